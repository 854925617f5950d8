"""`model.incremental(...)`: scores solutions as they grow."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from hf_bis.answers.steps import Candidate
from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.modeling.engine.inference import encode_problem
from hf_bis.modeling.engine.sessions import open_session
from hf_bis.modeling.memory import default_cache_memory
from hf_bis.modeling.prompts import Prefix
from hf_bis.ranking.scorers import OnOverflow, Scores

if TYPE_CHECKING:
    from hf_bis.modeling.model import ProcessRewardModel


class IncrementalPool:
    """Scores candidates for several questions in shared passes, and never computes a beginning that it still holds.

    The caller numbers the questions.

    Attributes:
        room: How many questions it is for.
        max_memory: Each one's share of the bytes that it keeps. Where they share passes, one can take another's.
    """

    def __init__(
        self, model: "ProcessRewardModel", room: int, max_memory: int, token_budget: int | None = None
    ) -> None:
        self.room, self.max_memory, self._model, self._token_budget = room, max_memory, model, token_budget
        self._prefixes: dict[int, Prefix] = {}
        self._start()

    @property
    def memory(self) -> int:
        """The bytes that it keeps now."""
        return self._session.nbytes

    def add(self, number: int, problem: Problem) -> None:
        """Encode a question and its images."""
        with problem.named_errors():
            self._prefixes[number] = self._model.prompt_format.encode_prefix(problem.whole_question, problem.images)

    def score(self, problems: Mapping[int, Problem], on_overflow: OnOverflow) -> list[Scores]:
        """The scores of new candidates for questions that were added."""
        model = self._model
        asked = {
            number: (each, encode_problem(model.prompt_format, each, on_overflow, self._prefixes[number]))
            for number, each in problems.items()
        }
        if self._weights_version != model.weights_version:
            self._start()
        return [list(map(model.head.scores, each)) for each in self._session.outputs(asked).values()]

    def remove(self, number: int) -> None:
        """Make room for another question."""
        del self._prefixes[number]
        self._session.forget(number)

    def _start(self) -> None:
        self._weights_version = self._model.weights_version
        self._session = open_session(self._model.runner(self._token_budget), self.max_memory, self.room)


class IncrementalScorer:
    """Scores candidates for one question, and never computes a beginning that it still holds.

    Attributes:
        max_memory: The most bytes of keys and values that it keeps between calls. Past that, the beginnings that were
            used longest ago are dropped, and computed again if they come back.
    """

    def __init__(
        self, model: "ProcessRewardModel", problem: Problem, max_memory: int | None, token_budget: int | None
    ) -> None:
        if max_memory is not None and not (isinstance(max_memory, int | float) and max_memory >= 0):
            raise InputError(f"max_memory is {max_memory!r}; give a number of bytes, such as 2 * 2**30.")
        self.max_memory = default_cache_memory(model.device) if max_memory is None else int(max_memory)
        self._pool = IncrementalPool(model, 1, self.max_memory, token_budget)
        self._problem, self._lock = problem, threading.Lock()
        self._pool.add(0, problem)

    @property
    def memory(self) -> int:
        """The bytes that it keeps now."""
        return self._pool.memory

    def score(self, candidates: Sequence[Candidate], *, on_overflow: OnOverflow = "error") -> list[list[float]]:
        """What the model's `score` gives for these candidates: one probability for each of their steps, old and new."""
        with self._lock:
            return self._pool.score({0: replace(self._problem, candidates=candidates)}, on_overflow)[0]

    def __repr__(self) -> str:
        return f"IncrementalScorer({self.memory / 2**20:,.0f} of {self.max_memory / 2**20:,.0f} MiB)"
