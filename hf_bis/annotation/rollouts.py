"""Gives each problem its rollouts: the candidates that it came with, or new solutions."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_bis.annotation.cases import Case, Rollout
from hf_bis.annotation.samples import Samples
from hf_bis.answers.steps import BLANK_LINE, Separator, TooManySteps, split_steps, text_of
from hf_bis.generation.policy import Completion


@dataclass(frozen=True)
class Writing:
    """How new solutions become rollouts. See `annotate`."""

    count: int
    max_steps: int
    separator: Separator
    keep_reasoning: bool

    def add_rollouts(self, case: Case, samples: Samples, *, graded: bool) -> int:
        """Returns how many were left out as empty or with a blank step. Candidates get a verdict only if `graded`."""
        found = self._given(case, samples, graded) if case.problem.candidates else self._written(case, samples)
        for number, steps, is_right in found:
            if steps and all(map(str.strip, steps)):
                case.rollouts.append(Rollout(case, number, steps, samples.prefixes_of(case, steps), is_right))
        return len(found) - len(case.rollouts)

    def _written(self, case: Case, samples: Samples) -> list[tuple[int, list[str], bool | None]]:
        root, found = samples.root(case), []
        for number in range(self.count if root.known(self.count) == self.count else 0):
            solution, is_right = samples.solutions[root][number]
            try:
                steps = split_steps(solution.text, self.separator, keep_reasoning=self.keep_reasoning)
            except TooManySteps:
                steps = []
            found.append((number, merged(steps, self.max_steps), is_right if solution.finish != "length" else None))
        return found

    def _given(self, case: Case, samples: Samples, graded: bool) -> list[tuple[int, list[str], bool | None]]:
        problem = case.problem
        if not graded:
            return [(number, steps, None) for number, steps in enumerate(problem.steps)]
        verdicts = (samples.judge.verdict(case, (), Completion(text_of(each), 0)) for each in problem.solutions)
        flags = problem.correct if problem.correct is not None and not samples.judge.grader else verdicts
        return list(zip(range(len(problem.steps)), problem.steps, flags, strict=True))


def merged(steps: Sequence[str], most: int) -> list[str]:
    """At most `most` steps. As in VisualPRM, equally many are joined into each, so 13 become 7 and not 12."""
    size = max(-(-len(steps) // most), 1)
    return [BLANK_LINE.join(steps[start : start + size]) for start in range(0, len(steps), size)]
