"""Curate, train and use multimodal process reward models with the Balanced-Information Score.

Names load on first use, so importing the package costs nothing and needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_bis.errors import InputError as InputError
from hf_bis.version import __version__ as __version__

if TYPE_CHECKING:
    from hf_bis.annotation.annotating import annotate as annotate
    from hf_bis.answers.grading import final_answer as final_answer
    from hf_bis.answers.grading import is_correct as is_correct
    from hf_bis.answers.steps import split_steps as split_steps
    from hf_bis.curation.add_bis import add_bis as add_bis
    from hf_bis.curation.splitting import split_by_question as split_by_question
    from hf_bis.data.loading import load_rollouts as load_rollouts
    from hf_bis.data.problem_files import load_problems as load_problems
    from hf_bis.data.problems import Problem as Problem
    from hf_bis.evaluation.step_metrics import step_metrics as step_metrics
    from hf_bis.evaluation.thresholds import best_threshold as best_threshold
    from hf_bis.generation.loading import load_policy as load_policy
    from hf_bis.generation.policy import Completion as Completion
    from hf_bis.generation.policy import Policy as Policy
    from hf_bis.generation.policy import Prompt as Prompt
    from hf_bis.hub.datasets import push_dataset as push_dataset
    from hf_bis.images.pictures import load_image as load_image
    from hf_bis.integrations.rewards import prm_reward as prm_reward
    from hf_bis.judging.evaluating import evaluate as evaluate
    from hf_bis.judging.reranking import rerank as rerank
    from hf_bis.modeling.model import ProcessRewardModel as ProcessRewardModel
    from hf_bis.ranking.ranking import Ranking as Ranking
    from hf_bis.ranking.ranking import StepScorer as StepScorer
    from hf_bis.ranking.ranking import rank_scores as rank_scores
    from hf_bis.ranking.voting import vote as vote
    from hf_bis.search.many import solve_many as solve_many
    from hf_bis.search.solutions import Solution as Solution
    from hf_bis.search.solving import solve as solve
    from hf_bis.selection.filtering import bis_filter as bis_filter
    from hf_bis.selection.selecting import rebuild_selection as rebuild_selection
    from hf_bis.selection.selecting import select as select
    from hf_bis.selection.selection import Selection as Selection
    from hf_bis.serving.client import RemoteRewardModel as RemoteRewardModel
    from hf_bis.study.grid import run_study as run_study
    from hf_bis.training.arguments import PRMTrainingArguments as PRMTrainingArguments
    from hf_bis.training.trainer import PRMTrainer as PRMTrainer

_MODULES = {
    "annotate": "annotation.annotating",
    "load_policy": "generation.loading",
    "Completion": "generation.policy",
    "Policy": "generation.policy",
    "Prompt": "generation.policy",
    "final_answer": "answers.grading",
    "is_correct": "answers.grading",
    "split_steps": "answers.steps",
    "evaluate": "judging.evaluating",
    "rerank": "judging.reranking",
    "add_bis": "curation.add_bis",
    "bis_filter": "selection.filtering",
    "Selection": "selection.selection",
    "rebuild_selection": "selection.selecting",
    "select": "selection.selecting",
    "split_by_question": "curation.splitting",
    "load_image": "images.pictures",
    "load_rollouts": "data.loading",
    "Problem": "data.problems",
    "load_problems": "data.problem_files",
    "step_metrics": "evaluation.step_metrics",
    "best_threshold": "evaluation.thresholds",
    "push_dataset": "hub.datasets",
    "ProcessRewardModel": "modeling.model",
    "Ranking": "ranking.ranking",
    "StepScorer": "ranking.ranking",
    "rank_scores": "ranking.ranking",
    "vote": "ranking.voting",
    "solve": "search.solving",
    "solve_many": "search.many",
    "Solution": "search.solutions",
    "prm_reward": "integrations.rewards",
    "RemoteRewardModel": "serving.client",
    "run_study": "study.grid",
    "PRMTrainingArguments": "training.arguments",
    "PRMTrainer": "training.trainer",
}

__all__ = ["InputError", "__version__", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hf_bis' has no attribute {name!r}")
    return getattr(import_module(f"hf_bis.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
