"""The paper's own model of the problem: a logistic head on frozen hidden states."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hf_bis.data.problems import Problem
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.study.features import step_features
from hf_bis.study.students import Learned, TrainingSubset
from hf_bis.training.schedule import Schedule

ROLLOUTS_PER_UPDATE = 8
LEARNING_RATE = 0.1
# Directions with less than this share of the mean variance are mostly noise, and whitening leaves them small.
SHRINKAGE = 0.1
_WHITENING_SAMPLE = 20_000


class Probe:
    """Trains a head by SGD with cosine decay, on features whitened without looking at any label.

    Args:
        corpus: The training rollouts, grouped by question, with their MC scores as `step_scores`.
        rows: For each candidate of `corpus`, in order, its position in the dataset that lessons refer to.
        evaluation: The problems to score after each run.
        load_model: Loads the backbone, if its hidden states are not in `folder` yet.
        folder: Where the hidden states are kept.
    """

    def __init__(
        self,
        corpus: list[Problem],
        rows: np.ndarray,
        evaluation: list[Problem],
        load_model: Callable[[], ProcessRewardModel],
        folder: Path,
    ) -> None:
        self._evaluation = evaluation
        self._hidden, self._tokens = step_features([*corpus, *evaluation], load_model, folder)
        scores = [np.array(each) for problem in corpus for each in problem.step_scores or ()]
        self._mc = np.concatenate(scores)
        self._starts = np.cumsum([0, *map(len, scores)])
        self._question = np.repeat(np.arange(len(corpus)), [len(each.candidates) for each in corpus])
        self._candidate = np.zeros(rows.max() + 1, np.int64)
        self._candidate[rows] = np.arange(len(rows))
        sample = np.asarray(self._hidden[: len(self._mc) : 1 + len(self._mc) // _WHITENING_SAMPLE], np.float64)
        sample = sample[np.isfinite(sample[:, 0])]
        self._mean, spread = sample.mean(axis=0), sample.std(axis=0) + 1e-6
        standard = (sample - self._mean) / spread
        variances, directions = np.linalg.eigh(standard.T @ standard / len(standard))
        self._whiten = (directions / np.sqrt(variances.clip(0) + SHRINKAGE) / spread[:, None]).astype(np.float32)
        self._test = self._inputs(np.arange(len(self._mc), len(self._hidden)))

    def learn(self, subset: TrainingSubset) -> Learned:
        """Train a head from zero and score the evaluation problems."""
        candidates = self._candidate[subset.rows]
        schedule = Schedule(candidates, candidates, ROLLOUTS_PER_UPDATE, 1, 1, 0, subset.seed)
        updates = math.ceil(subset.passes * len(schedule))
        batches: list[np.ndarray] = []
        while len(batches) < updates:
            batches += schedule
            schedule.epoch += 1
        weights = np.zeros(self._test.shape[1])
        for update, batch in enumerate(batches[:updates]):
            steps = np.concatenate([np.arange(self._starts[each], self._starts[each + 1]) for each in batch])
            inputs, targets = self._inputs(steps), self._mc[steps] if subset.soft else self._mc[steps] > 0
            fits = np.isfinite(inputs[:, 0])
            gradient = (_sigmoid(inputs[fits] @ weights) - targets[fits]) @ inputs[fits] / max(fits.sum(), 1)
            weights -= LEARNING_RATE * (1 + math.cos(math.pi * update / updates)) / 2 * gradient
        flat = iter(_sigmoid(self._test @ weights).tolist())
        scores = [[[next(flat) for _ in steps] for steps in problem.steps] for problem in self._evaluation]
        first_of_question = candidates[np.unique(self._question[candidates], return_index=True)[1]]
        tokens = self._tokens[first_of_question, 0].sum() + self._tokens[candidates, 1].sum()
        return Learned(scores, round(subset.passes * int(tokens)))

    def _inputs(self, steps: np.ndarray) -> np.ndarray:
        whitened = (self._hidden[steps] - self._mean).astype(np.float32) @ self._whiten
        return np.concatenate([whitened, np.ones((len(steps), 1), np.float32)], axis=1)


def _sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(log_odds / 2)) / 2
