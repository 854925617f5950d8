"""What counts as a candidate solution, and its steps."""

import re
from collections.abc import Sequence

from hf_bis.errors import InputError

Candidate = str | Sequence[str]

MAX_STEPS = 10_000


def split_steps(candidate: Candidate) -> list[str]:
    """The steps of a candidate: a list as it is, a string split at blank lines."""
    if isinstance(candidate, str):
        steps = [step.strip() for step in re.split(r"\n\s*\n", candidate) if step.strip()]
    elif isinstance(candidate, Sequence) and all(isinstance(step, str) for step in candidate):
        steps = list(candidate)
    else:
        raise InputError(f"A candidate is a string or a list of strings; got {candidate!r:.80}.")
    if len(steps) > MAX_STEPS:
        raise InputError(f"A candidate has {len(steps):,} steps, past the limit of {MAX_STEPS:,}.")
    return steps
