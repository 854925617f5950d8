"""What `annotate` returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hf_bis.annotation.cases import Prefix
from hf_bis.generation.policy import CHARS_A_TOKEN
from hf_bis.io.results import AsJson
from hf_bis.io.text_table import format_table

if TYPE_CHECKING:
    from datasets import Dataset

_FAST_NOTE = (
    "fast gives hard labels. A step that a right answer vouches for scores 1 with no samples, and one that stopped at "
    "its first success scores too high, so reliability is inflated and soft labels are biased."
)


@dataclass(frozen=True)
class Cost(AsJson):
    """Generated tokens. Prompts are not counted.

    Attributes:
        tokens: What this call spent, on new solutions and on continuations.
        continuations: How many of those it drew.
        rollouts: How many new solutions it drew.
        reused_tokens: What earlier calls spent on these problems.
        full_tokens: What the method `full` costs in all. For steps that were not sampled fully, it is an estimate.
    """

    tokens: int
    continuations: int
    rollouts: int
    reused_tokens: int
    full_tokens: int

    @property
    def saving(self) -> float:
        """How many times more `full` costs than all that was spent on these problems."""
        return self.full_tokens / max(self.tokens + self.reused_tokens, 1)


@dataclass(frozen=True, repr=False)
class Annotation(AsJson):
    """The result of `annotate`. It prints as a summary.

    Attributes:
        dataset: The rollout rows. With a fraction, they are the subset, with the BIS columns.
        folder: The run's folder, which `load_rollouts`, `select` and `hf-bis train` read.
        rows: How many rollouts `dataset` has.
        rollouts: How many there were to annotate.
        finished: False after a dry run, and if `max_tokens` stopped the run.
        estimated_tokens: After a dry run, what all problems will cost.
        samples: The `count` of all samples, and how many were `right`, `unanswered` or `cut_off` by the length limit.
        left_out: How many problems the policy `refused`, and how many solutions were `empty`.
    """

    dataset: "Dataset"
    folder: str
    method: str
    fraction: float | None
    problems: int
    rollouts: int
    rows: int
    finished: bool
    cost: Cost
    estimated_tokens: int | None
    samples: dict[str, int]
    left_out: dict[str, int]

    def _json_value(self) -> object:
        return {name: value for name, value in vars(self).items() if name != "dataset"}

    def __repr__(self) -> str:
        cost, share = self.cost, f" at {100 * self.fraction:g}%" if self.fraction else ""
        rows = [
            (f"{self.method}{share}", ""),
            ("problems", f"{self.problems:,}"),
            *([("rollouts", f"{self.rollouts:,}"), ("rows", f"{self.rows:,}")] * (self.estimated_tokens is None)),
            ("solutions written", f"{cost.rollouts:,}"),
            ("continuations drawn", f"{cost.continuations:,}"),
            ("tokens spent", f"{cost.tokens:,}"),
            *[("tokens reused", f"{cost.reused_tokens:,}")] * bool(cost.reused_tokens),
            ("tokens of full, about", f"{cost.full_tokens:,}"),
        ]
        if self.estimated_tokens is not None and self.method != "full":
            rows.append((f"tokens of {self.method}, about", f"{self.estimated_tokens:,}"))
        elif self.finished and self.method != "full":
            rows.append(("saving against full", f"{cost.saving:.1f}x"))
        return "\n".join([format_table(rows), "", *self._notes()])

    def _notes(self) -> list[str]:
        count, notes = max(self.samples["count"], 1), []
        kinds = {"right": "were right", "unanswered": "stated no answer", "cut_off": "were cut off by the length limit"}
        shares = (f"{self.samples[name]:,} ({self.samples[name] / count:.0%}) {words}" for name, words in kinds.items())
        notes.append(f"Of {self.samples['count']:,} samples, {', '.join(shares)}.")
        if any(self.left_out.values()):
            notes.append(
                "Left out: {refused:,} problems that the policy refused, {empty:,} empty solutions.".format(
                    **self.left_out
                )
            )
        if self.estimated_tokens is not None:
            notes.append("This was a dry run on a few problems. A real run in the same folder reuses its samples.")
        elif not self.finished:
            notes.append("The run stopped at its limit of tokens. Repeat it to go on.")
        return notes + [_FAST_NOTE] * (self.method == "fast")


def full_tokens(prefixes: Iterable[Prefix], limit: int) -> int:
    """What `limit` samples of each cost. One with none is taken to cost what is left of its rollout."""
    known = sampled_tokens = sampled_chars = other_chars = 0.0
    for prefix in prefixes:
        count, chars = prefix.drawn.bit_count(), sum(map(len, prefix.steps[prefix.depth :])) + 1
        if not prefix.depth:
            known += prefix.tokens
        elif count:
            known += limit * prefix.tokens / count
            sampled_tokens, sampled_chars = sampled_tokens + prefix.tokens / count, sampled_chars + chars
        else:
            other_chars += chars
    return round(known + limit * other_chars * (sampled_tokens / sampled_chars if sampled_chars else 1 / CHARS_A_TOKEN))
