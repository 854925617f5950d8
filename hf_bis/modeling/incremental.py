"""`model.incremental(...)`: scores solutions as they grow."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from hf_bis.answers.steps import Candidate
from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.modeling.engine.inference import encode_problem
from hf_bis.modeling.engine.sessions import open_session
from hf_bis.modeling.memory import default_cache_memory
from hf_bis.ranking.scorers import OnOverflow

if TYPE_CHECKING:
    from hf_bis.modeling.model import ProcessRewardModel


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
        self._model, self._problem, self._token_budget, self._lock = model, problem, token_budget, threading.Lock()
        with problem.named_errors():
            self._prefix = model.prompt_format.encode_prefix(problem.question, problem.images)
        self._start()

    @property
    def memory(self) -> int:
        """The bytes that it keeps now."""
        return self._session.nbytes

    def score(self, candidates: Sequence[Candidate], *, on_overflow: OnOverflow = "error") -> list[list[float]]:
        """What the model's `score` gives for these candidates: one probability for each of their steps, old and new."""
        model, problem = self._model, replace(self._problem, candidates=candidates)
        group = encode_problem(model.prompt_format, problem, on_overflow, self._prefix)
        with self._lock, problem.named_errors():
            if self._weights_version != model.weights_version:
                self._start()
            return list(map(model.head.scores, self._session.outputs(group)))

    def _start(self) -> None:
        self._weights_version = self._model.weights_version
        self._session = open_session(self._model.runner(self._token_budget), self.max_memory)

    def __repr__(self) -> str:
        return f"IncrementalScorer({self.memory / 2**20:,.0f} of {self.max_memory / 2**20:,.0f} MiB)"
