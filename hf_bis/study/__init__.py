"""The synthetic task, the demo and strategy-by-fraction studies."""
