"""Runs rollouts through a backbone, computing what they share once."""
