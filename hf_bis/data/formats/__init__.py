"""The layouts that are read, and the formats that are written."""
