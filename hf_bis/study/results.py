"""A study's runs, as a table and as the paper's figure."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from hf_bis.evaluation.intervals import Estimate, mean_estimate
from hf_bis.io.text_table import format_table
from hf_bis.report.figures import curves_figure

FULL = "full"


@dataclass(frozen=True)
class RunRecord:
    """One run. The run on all rollouts has the strategy `full` and the fraction 1.

    `subset` is a hash of the rows that a strategy of the user's chose, since its code may change under its name.
    """

    strategy: str
    fraction: float
    seed: int
    overall_f1: float
    auc: float
    rollouts: int
    tokens: int
    subset: str = ""


def read_runs(path: Path) -> list[RunRecord]:
    """The runs that a results file holds, if it exists. JSON stores an undefined AUC as null."""
    stored = json.loads(path.read_bytes()) if path.is_file() else []
    return [RunRecord(**each | {"auc": math.nan if each["auc"] is None else each["auc"]}) for each in stored]


@dataclass(frozen=True, repr=False)
class StudyResult:
    """The runs of a study. It prints as a table of means over seeds."""

    runs: list[RunRecord]

    def estimate(self, strategy: str, fraction: float, metric: str = "overall_f1") -> Estimate:
        """The mean of a cell's runs, with its 95% interval over seeds."""
        cell = [run for run in self.runs if (run.strategy, run.fraction) == (strategy, fraction)]
        return mean_estimate([getattr(run, metric) for run in cell])

    def figure(self) -> bytes:
        """Overall F1 against the fraction, as a PNG."""
        fractions = sorted({run.fraction for run in self.runs if run.strategy != FULL})
        strategies = dict.fromkeys(run.strategy for run in self.runs if run.strategy != FULL)
        has_full = any(run.strategy == FULL for run in self.runs)
        return curves_figure(
            [100 * fraction for fraction in fractions],
            {name: [self.estimate(name, fraction) for fraction in fractions] for name in strategies},
            xlabel="rollouts kept (%)",
            ylabel="overall F1 (%)",
            level=("all data", self.estimate(FULL, 1.0)) if has_full else None,
        )

    def __repr__(self) -> str:
        rows = [["strategy", "kept", "rollouts", "tokens", "overall F1", "AUC"]]
        for strategy, fraction in dict.fromkeys((run.strategy, run.fraction) for run in self.runs):
            sizes = [f"{self.estimate(strategy, fraction, name).value:,.0f}" for name in ("rollouts", "tokens")]
            figures = [str(self.estimate(strategy, fraction, name)) for name in ("overall_f1", "auc")]
            rows.append([strategy, f"{100 * fraction:g}%", *sizes, *figures])
        seeds = len({run.seed for run in self.runs})
        return f"{format_table(rows)}\n\nMeans in % [95% interval] over {seeds} seed{'s' * (seeds > 1)}."
