"""`select`, and what users do with its result. It joins curation, the report and the Hub."""
