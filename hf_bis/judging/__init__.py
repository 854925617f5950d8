"""`evaluate` and `rerank`. They join a scorer, a run's folder, the figures and the report."""
