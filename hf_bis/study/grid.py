"""`run_study`: does selection help on this corpus, and how much should be kept?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import xxhash
from tqdm import tqdm

from hf_bis.curation.dataset_pools import DatasetPool
from hf_bis.curation.strategies import Plan, Strategy
from hf_bis.curation.subset import Subset
from hf_bis.errors import InputError, check_choice
from hf_bis.evaluation.benchmark import ThresholdChoice, ThresholdedScores
from hf_bis.io.atomic import StrPath, write_bytes, write_json, write_text
from hf_bis.io.run_folder import RunFolder
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.study import testbed
from hf_bis.study.material import StudyData, prepare_material
from hf_bis.study.probe import Probe
from hf_bis.study.results import FULL, RunRecord, StudyResult, read_runs
from hf_bis.study.students import Student, TrainerStudent, TrainingSubset

STRATEGIES = ("bis", "mixed", "low-mc", "random", "reliable")
FRACTIONS = (0.05, 0.1, 0.25, 0.5, 1.0)

_TUNING_SHARE = 0.3


def run_study(
    rollouts: Any = None,
    evaluation: Any = None,
    *,
    output: StrPath,
    strategies: Sequence[str] | Mapping[str, Strategy] = STRATEGIES,
    fractions: Sequence[float] = FRACTIONS,
    seeds: Sequence[int] = range(5),
    student: Literal["probe", "trainer"] = "probe",
    budget: Literal["single-pass", "matched-updates"] = "single-pass",
    labels: Literal["hard", "soft"] = "hard",
    backbone: str = testbed.BACKBONE,
    backbone_kwargs: dict[str, Any] | None = None,
    training_arguments: dict[str, Any] | None = None,
    text_only: bool = False,
    cache: StrPath | None = None,
) -> StudyResult:
    """Train a student on each strategy's subset at each fraction, and judge it on questions that it never saw.

    Each run's threshold is tuned on 30% of the evaluation questions, and its figures come from the other 70%.

    Args:
        rollouts: A `Dataset` of rollouts. By default the simulated testbed, with its own evaluation set.
        evaluation: Rollouts, or problems with step labels. By default a fifth of the questions in `rollouts`.
        output: The folder for `results.json`, `table.txt` and `figure.png`. Runs that it holds are not repeated.
        strategies: Strategies by name, or a mapping from your own names to scoring functions.
        fractions: The shares to keep. 1 is the run on all data.
        seeds: Each seeds the tie-break and the order of training.
        student: A logistic head on frozen hidden states (`probe`), or `PRMTrainer` (`trainer`).
        budget: One pass over the subset, or as many updates as one pass over all data takes.
        labels: `hard` or `soft`.
        backbone: The model that the student starts from.
        backbone_kwargs: Passed to `from_backbone`.
        training_arguments: Fields of `PRMTrainingArguments`, for the trainer.
        text_only: Show the student no images.
        cache: The folder for the probe's hidden states, which studies can share. By default inside `output`.
    """
    check_choice("student", student, ("probe", "trainer"))
    check_choice("budget", budget, ("single-pass", "matched-updates"))
    check_choice("labels", labels, ("hard", "soft"))
    named: dict[str, Any] = dict(strategies) if isinstance(strategies, Mapping) else {name: name for name in strategies}
    cells = [(name, fraction) for name in named for fraction in sorted(fractions) if fraction != 1]
    cells += [(FULL, 1.0)] if 1 in fractions else []
    plans = {
        (name, fraction, seed): Plan(fraction, strategy=named.get(name, "random"), seed=seed)
        for name, fraction in cells
        for seed in seeds
    }
    if not plans:
        raise InputError("A study needs at least one strategy, fraction and seed.")
    if rollouts is None:
        rollouts, own_evaluation = testbed.make_testbed()
        evaluation = own_evaluation if evaluation is None else evaluation
        if backbone == testbed.BACKBONE:
            backbone_kwargs = {"processor_kwargs": testbed.PROCESSOR_KWARGS} | (backbone_kwargs or {})
            training_arguments = testbed.TRAINING_ARGUMENTS | (training_arguments or {})
    material, folder = prepare_material(rollouts, evaluation, text_only=text_only), Path(output)
    model = {"backbone": str(backbone), "backbone_kwargs": backbone_kwargs or {}, "text_only": text_only}
    features = {"data": material.digest(), **model}
    training = (training_arguments or {}) if student == "trainer" else {}
    RunFolder(folder, "study", "results.json").claim(
        features | {"student": student, "budget": budget, "labels": labels, "training_arguments": training}
    )

    runs = {(run.strategy, run.fraction, run.seed): run for run in read_runs(folder / "results.json")}
    pool = DatasetPool(material.rollouts)
    subsets = {
        key: xxhash.xxh3_64_hexdigest(Subset(pool, plan).rows.tobytes())
        for key, plan in plans.items()
        if callable(plan.strategy)
    }
    if todo := [key for key in plans if key not in runs or runs[key].subset not in ("", subsets.get(key))]:
        learner: Student
        if student == "probe":
            features_folder = Path(cache or folder / "hidden-states")
            RunFolder(features_folder, "study", "results.json", option="cache").claim(features)
            load = partial(ProcessRewardModel.from_backbone, backbone, **backbone_kwargs or {})
            corpus, problems = material.shown(material.corpus), material.shown(material.evaluation)
            learner = Probe(corpus, material.rows, problems, load, features_folder)
        else:
            learner = _trainer(material, backbone, backbone_kwargs or {}, training)
        for key in tqdm(todo, "Runs", unit="run"):
            rows = Subset(pool, plans[key]).rows
            passes = len(material.rollouts) / len(rows) if budget == "matched-updates" else 1.0
            learned = learner.learn(TrainingSubset(rows, passes, labels == "soft", key[2]))
            scored = [
                replace(each, step_scores=own) for each, own in zip(material.evaluation, learned.scores, strict=True)
            ]
            judged = ThresholdedScores(scored, ThresholdChoice(held_out=_TUNING_SHARE))
            metrics = judged.steps.metrics(judged.threshold)
            runs[key] = RunRecord(
                key[0], key[1], key[2], metrics.overall_f1, metrics.auc, len(rows), learned.tokens, subsets.get(key, "")
            )
            write_json(folder / "results.json", list(runs.values()))
    result = StudyResult([runs[key] for key in plans])
    write_text(folder / "table.txt", f"{result}\n")
    write_bytes(folder / "figure.png", result.figure())
    return result


def _trainer(material: StudyData, backbone: str, backbone_kwargs: dict[str, Any], arguments: dict[str, Any]) -> Student:
    rollouts = material.rollouts
    if material.text_only:
        rollouts = rollouts.remove_columns([name for name in rollouts.column_names if "image" in name])
    return TrainerStudent(rollouts, material.shown(material.evaluation), backbone, backbone_kwargs, arguments)
