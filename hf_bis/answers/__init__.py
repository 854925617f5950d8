"""Reads solutions as models write them: their steps, their final answers, and whether two answers are the same."""
