"""Timings of hf_bis beside plain ways of doing the same work."""
