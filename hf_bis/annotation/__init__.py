"""Makes Monte Carlo scores: what to sample next, and the run that keeps the samples."""
