"""Step metrics, thresholds, intervals and Best-of-N. Needs no torch."""
