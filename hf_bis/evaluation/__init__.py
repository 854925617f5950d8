"""Step metrics, thresholds, intervals and saved scores. Needs no torch."""
