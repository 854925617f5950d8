"""`solve`: a policy writes solutions, and a reward model decides which to go on with and which to keep."""
