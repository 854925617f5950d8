"""What `eval` and `rerank` share: their options, and scoring on several processes."""

import datetime
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hf_bis.cli.models import loading_of, model_options
from hf_bis.cli.options import READING, given, reading_options, separator_of, splitting_options, together

if TYPE_CHECKING:
    from hf_bis.judging.jobs import Job

scoring_options = together(
    click.argument("arguments", nargs=-1, required=True, metavar="[MODEL] DATA"),
    click.option(
        "--output",
        type=click.Path(file_okay=False, path_type=Path),
        help="Folder for scores and results. Repeat the command to resume. By default one named for the run.",
    ),
    click.option("--report", metavar="FILE", help="Write an HTML page that shows where the model was wrong."),
    reading_options,
    splitting_options,
    model_options,
    click.option("--on-overflow", type=click.Choice(["error", "nan"]), default="error", help="For longer candidates."),
    click.option("--token-budget", type=click.IntRange(1), help="Tokens in a forward pass; lower it to save memory."),
    click.option("--seed", type=click.IntRange(0), default=0, help="Seed of the resamples."),
)


def make_job(command: str, options: dict[str, Any], protocol: Any = "standard") -> "Job":
    """Read DATA. MODEL is loaded later, and only if something is left to score."""
    from hf_bis.data.problem_files import ProblemReader
    from hf_bis.data.sources.options import ReadOptions
    from hf_bis.images.inputs import public_url
    from hf_bis.judging.jobs import Job

    *names, data = options["arguments"]
    if len(names) > 1:
        raise click.UsageError("Give MODEL and DATA, or only DATA with saved scores.")
    separator = separator_of(options)
    reading = ReadOptions(**given(options, *READING, "on_invalid"), purpose="evaluation")
    reader = ProblemReader(reading, separator, options["keep_reasoning"], for_reranking=command == "rerank")
    model = names[0] if names else None
    if public_url(model) and options["token_budget"]:
        raise click.UsageError("--token-budget is for a model in this process.")
    scoring = given(options, "on_overflow", "token_budget")
    return Job(model, data, reader, options["output"], protocol, scoring, loading_of(options), command)


def share_scoring(job: "Job") -> None:
    """Under a launcher, score this process's share and wait for the others. All but the first end here."""
    process, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if processes > 1 and job.scorer:
        from torch import distributed

        job.score_share(process, processes)
        # Processes share nothing but the folder, so one may finish hours before another.
        distributed.init_process_group("gloo", timeout=datetime.timedelta(days=7))
        distributed.barrier()
        distributed.destroy_process_group()
    if process:
        raise click.exceptions.Exit


def say_where(job: "Job") -> None:
    """Name the folder with the results, if there is one."""
    if job.folder:
        click.echo(f"Results are in {job.folder}", err=True)
