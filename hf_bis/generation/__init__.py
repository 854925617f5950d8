"""Policies: the models that write solutions, behind a server or run by transformers."""
