"""From what the user names to records: files, splits, corpora and stored subsets."""
