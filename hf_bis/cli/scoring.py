"""What `eval` and `rerank` share: their model options, and scoring with resume on one or several processes."""

import datetime
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hf_bis.cli.options import READING, given, reading_options, together
from hf_bis.errors import refusals_as_input_errors

if TYPE_CHECKING:
    from hf_bis.data.problems import Problem

scoring_options = together(
    click.argument("arguments", nargs=-1, required=True, metavar="[MODEL] DATA"),
    click.option(
        "--output",
        type=click.Path(file_okay=False, path_type=Path),
        help="Folder for scores and results. Repeat the command to resume. By default one named for the run.",
    ),
    reading_options,
    click.option("--model-revision", metavar="REV", help="Branch, tag or commit of the model."),
    click.option(
        "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="By default bfloat16 on a GPU."
    ),
    click.option("--device-map", metavar="MAP", help="Such as cpu, cuda:1 or auto. By default this process's GPU."),
    click.option("--max-length", type=click.IntRange(1), help="Tokens in a candidate. By default the model's."),
    click.option("--on-overflow", type=click.Choice(["error", "nan"]), default="error", help="For longer candidates."),
    click.option("--token-budget", type=click.IntRange(1), help="Tokens in a forward pass; lower it to save memory."),
    click.option("--seed", type=click.IntRange(0), default=0, help="Seed of the resamples."),
)


def scored_problems(
    command: str, options: dict[str, Any], *, check: Callable[["Problem"], None], authors_protocol: bool = False
) -> tuple[list["Problem"], dict[str, Any], Path | None]:
    """The problems with step scores, the record of the run that made them, and the output folder.

    With no MODEL the scores are read from DATA. Processes other than the first end here once their share is done.
    """
    from hf_bis.data.problem_files import load_problems
    from hf_bis.evaluation.runs import load_scored

    *model, data = options["arguments"]
    if len(model) > 1:
        raise click.UsageError("Give MODEL and DATA, or only DATA with saved scores.")
    reading = given(options, *READING)
    problems, run = (load_problems(data, **reading), {}) if model else load_scored(data, **reading)
    for problem in problems:
        check(problem)
    if model:
        return _score(command, model[0], problems, options, authors_protocol)
    if int(os.environ.get("RANK", 0)):
        raise click.exceptions.Exit
    return problems, run, options["output"]


def _score(
    command: str, name: str, problems: list["Problem"], options: dict[str, Any], authors_protocol: bool
) -> tuple[list["Problem"], dict[str, Any], Path]:
    import xxhash

    from hf_bis.evaluation.runs import Run, input_digest

    digest = input_digest(problems)
    from hf_bis.modeling.checkpoints import checkpoint_digest

    identity = {
        "model": checkpoint_digest(name, options["model_revision"]),
        "input": digest,
        "protocol": "authors" if authors_protocol else "standard",
        **{key: options[key] for key in ("dtype", "max_length", "on_overflow")},
    }
    folder = options["output"] or Path(f"{command}-{xxhash.xxh3_64_hexdigest(json.dumps(identity).encode())[:8]}")
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    run = Run(folder, identity)
    done = run.done()
    if done and not rank:
        click.echo(f"Resuming: {len(done):,} of {len(problems):,} problems are scored already.", err=True)
    if todo := [index for index in range(rank, len(problems), processes) if index not in done]:
        model = _load_model(name, options)
        run.begin(threshold=model.settings.threshold)

        def score_many(some: Iterable["Problem"]) -> Iterator[list[list[float]]]:
            some = map(_as_the_authors_do, some) if authors_protocol else some
            return model.score_many(some, on_overflow=options["on_overflow"], token_budget=options["token_budget"])

        run.score(score_many, problems, todo, quiet=rank > 0)
    if processes > 1:
        _wait_for_everyone()
    if rank:
        raise click.exceptions.Exit
    problems = run.scored(problems)
    run.finish(problems)
    return problems, run.folder.record(), folder


def _load_model(name: str, options: dict[str, Any]) -> Any:
    from hf_bis.modeling.model import ProcessRewardModel

    chosen = {key: options[key] for key in ("dtype", "device_map", "max_length")} | {
        "revision": options["model_revision"]
    }
    with refusals_as_input_errors(f"load {name}"):
        return ProcessRewardModel.from_pretrained(name, **{key: value for key, value in chosen.items() if value})


def _wait_for_everyone() -> None:
    from torch import distributed

    # Processes share nothing but the folder, so one may finish hours before another.
    distributed.init_process_group("gloo", timeout=datetime.timedelta(days=7))
    distributed.barrier()
    distributed.destroy_process_group()


def _as_the_authors_do(problem: "Problem") -> "Problem":
    """The paper's evaluation script removes <imageN> tags from the question and pastes the images into one."""
    import re

    from hf_bis.images.pictures import load_image, paste_into_grid

    with problem.named_errors():
        images = [paste_into_grid(list(map(load_image, problem.images)))] if problem.images else []
    return replace(problem, question=re.sub(r"<image\d+>", "", problem.question), images=images)
