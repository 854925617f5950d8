"""`hf-bis solve`."""

from pathlib import Path
from typing import Any

import click

from hf_bis.cli.models import loading_of, model_options, rule_options
from hf_bis.cli.options import READING, FunctionType, given, reading_options, separator_of, splitting_options
from hf_bis.cli.policies import policy_of, policy_options


@click.command()
@click.argument("reward_model", metavar="MODEL")
@click.argument("problems", nargs=-1, required=True, metavar="PROBLEMS...")
@click.option(
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for the solutions. Repeat the command to resume.",
)
@click.option(
    "--method",
    type=click.Choice(["adaptive", "best-of-n", "beam"]),
    multiple=True,
    default=["adaptive"],
    help="Repeat it to compare several. The first gives the solutions.",
)
@click.option(
    "--n", type=click.IntRange(1), multiple=True, default=[16], help="The most solutions to write. Repeatable."
)
@rule_options
@click.option("--good-enough", type=click.FloatRange(0, 1), default=0.9, help="Stop sampling at this step score.")
@click.option("--width", type=click.IntRange(1), default=2, help="Samples in a round, and beginnings in a beam.")
@click.option("--seed", type=int, default=0, help="Decides the samples.")
@click.option("--grader", type=FunctionType(), help="Your own is_correct(solution, answer).")
@policy_options
@reading_options
@splitting_options
@model_options
def solve(reward_model: str, problems: tuple[str, ...], output: Path, **options: Any) -> None:
    """Answer problems: a policy writes solutions, and MODEL picks among them.

    MODEL is a reward model's Hub id, folder or URL. PROBLEMS is a Hub id, file, folder, glob or zip file. With gold
    answers, this prints accuracy against tokens. The output folder is what rerank reads.
    """
    from hf_bis.data.problem_files import ProblemReader
    from hf_bis.data.sources.options import ReadOptions
    from hf_bis.search.many import make_plans
    from hf_bis.search.runs import SearchRun
    from hf_bis.serving.opening import as_scorer

    reading = ReadOptions(**given(options, *READING, "on_invalid"), purpose="evaluation")
    reader = ProblemReader(reading, separator_of(options), options["keep_reasoning"], for_policy=True)
    plans = make_plans(*(options[name] for name in ("method", "n", "rule", "good_enough", "width", "discount")))
    loading = loading_of(options)
    scorer = as_scorer(reward_model, **loading)
    run = SearchRun(list(problems), reader, scorer, plans, output, options["seed"], options["grader"], loading)
    click.echo(run.solve(policy_of(options)))
    click.echo(f"The solutions are in {output}", err=True)
