"""A simulated corpus whose true step labels are known.

Its sources were fixed from the statistics of VisualPRM400K, about 8% mixed rollouts and 4% negative steps, before any
strategy was compared on it. A lucky final answer gives a wrong step a small positive MC score: a pseudo-positive.
"""

from typing import Any

from hf_bis.data.problems import Problem
from hf_bis.study.task import PICTURE_SIZE, Source, make_problems, make_rollouts

BACKBONE = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile at the picture's own size. SmolVLM makes a token of every 64 x 64 pixels.
PROCESSOR_KWARGS: dict[str, Any] = {
    "do_image_splitting": False,
    "size": {"longest_edge": PICTURE_SIZE},
    "max_image_size": {"longest_edge": PICTURE_SIZE},
    "image_seq_len": (PICTURE_SIZE // 64) ** 2,
}
TRAINING_ARGUMENTS = {"learning_rate": 1e-4, "rollouts_per_update": 8}
SOURCES = (
    Source("one-digit", 1, misread=0.04, luck=0.02, wordings=2),
    Source("two-digits", 2, misread=0.035, luck=0.03, wordings=2),
    Source("two-small-digits", 2, misread=0.05, luck=0.04, font_size=70, clutter=4, wordings=2),
    Source("three-digits", 3, misread=0.045, luck=0.03, font_size=90, clutter=2, wordings=2),
)


def make_testbed(questions: int = 120, seed: int = 0) -> tuple[Any, list[Problem]]:
    """Rollouts with MC scores, 8 for each of `questions` pictures a source, and problems with true labels.

    The problems' solver errs more, so that about a third of their steps are wrong, as in VisualProcessBench.
    """
    rollouts = make_rollouts(SOURCES, questions, 8, seed)
    return rollouts, make_problems(SOURCES, max(questions // 3, 2), 6, misread=0.3, seed=seed)
