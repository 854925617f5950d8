"""`hf-bis annotate`."""

from pathlib import Path
from typing import Any

import click

from hf_bis.cli.options import READING, FunctionType, given, reading_options, separator_of, splitting_options
from hf_bis.cli.policies import policy_of, policy_options


@click.command()
@click.argument("problems", nargs=-1, required=True, metavar="PROBLEMS...")
@click.option(
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for the rows and all samples. Repeat the command to resume.",
)
@click.option("--fraction", type=float, help="Keep only this share of the rollouts, by BIS.")
@click.option(
    "--method", type=click.Choice(["full", "exact", "fast"]), help="[default: exact with --fraction, else full]"
)
@policy_options
@click.option("--rollouts", type=click.IntRange(1), default=4, help="Solutions to write for a problem that has none.")
@click.option("--continuations", type=click.IntRange(1), default=16, help="Samples from a step.")
@click.option("--max-steps", type=click.IntRange(1), default=12, help="Merge a new solution's steps down to this many.")
@click.option("--grader", type=FunctionType(), help="Your own is_correct(solution, answer).")
@click.option("--seed", type=int, default=0, help="Decides the samples.")
@click.option("--max-tokens", type=click.IntRange(0), help="Stop before this run has generated more tokens.")
@click.option("--dry-run", is_flag=True, help="Estimate the cost from a few problems.")
@click.option("--alpha", type=float, default=0.05, help="The constant in the BIS formula.")
@click.option("--ties", type=click.Choice(["hash", "first"]), default="hash", help="As in select.")
@click.option("--per-source/--overall", default=True, help="Rank within each source, or across all of them.")
@reading_options
@splitting_options
def annotate(problems: tuple[str, ...], output: Path, **options: Any) -> None:
    """Write solutions to your problems, and give each step its Monte Carlo score.

    PROBLEMS is a Hub id, file, folder, glob or zip file with questions and gold answers. The output folder is what
    select and train read.
    """
    from hf_bis.annotation.annotating import Annotator, make_scheme
    from hf_bis.annotation.rollouts import Writing
    from hf_bis.curation.strategies import Plan
    from hf_bis.data.problem_files import ProblemReader
    from hf_bis.data.sources.options import ReadOptions

    splitting = separator_of(options), options["keep_reasoning"]
    reader = ProblemReader(ReadOptions(**given(options, *READING, "on_invalid")), *splitting, for_policy=True)
    ranking = given(options, "fraction", "alpha", "ties", "per_source")
    writing = Writing(options["rollouts"], options["max_steps"], *splitting)
    scheme = make_scheme(
        options["method"], options["continuations"], writing, Plan(**ranking) if "fraction" in ranking else None
    )
    spending = (options[name] for name in ("grader", "seed", "max_tokens", "dry_run"))
    annotation = Annotator(list(problems), reader, output, scheme, *spending).run(policy_of(options))
    click.echo(annotation)
    if annotation.finished:
        click.echo(f"The rollouts are in {output}", err=True)
