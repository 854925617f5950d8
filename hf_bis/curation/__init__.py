"""The Balanced-Information Score, selection strategies and statistics."""
