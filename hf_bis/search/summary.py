"""What `solve_many` returns."""

from dataclasses import dataclass

from hf_bis.io.results import AsJson
from hf_bis.search.comparison import Point, comparison_table
from hf_bis.search.solutions import Solution


@dataclass(frozen=True, repr=False)
class Solving(AsJson):
    """The result of `solve_many`. It prints as a table.

    Attributes:
        solutions: One for each problem, by the first method. That of a problem which the policy refused is empty.
        correct: Whether each is right; None for a problem without a gold answer.
        accuracy: The share that is right, of those that have one.
        comparison: For each way to answer, its `method`, `n`, `accuracy` and `tokens`. Empty without gold answers.
        generated_tokens: What this call spent.
    """

    solutions: list[Solution]
    correct: list[bool | None]
    accuracy: float | None
    comparison: list[Point]
    generated_tokens: int

    def __repr__(self) -> str:
        count, graded = len(self.solutions), len(self.correct) - self.correct.count(None)
        notes = [f"Solved {count:,} problem{'s' * (count != 1)}. This call generated {self.generated_tokens:,} tokens."]
        if self.comparison:
            caption = f"Accuracy in % [95% interval] on {graded:,} problems, and generated tokens a problem."
            notes = [comparison_table(self.comparison), "", caption, *notes]
        if graded < count:
            notes.append(f"{count - graded:,} of them have no gold answer.")
        if unanswered := sum(each.answer is None for each in self.solutions):
            cut_off = sum(not each.finished for each in self.solutions)
            notes.append(f"{unanswered:,} of the solutions state no answer; {cut_off:,} were cut off or refused.")
        return "\n".join(notes)
