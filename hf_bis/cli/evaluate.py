"""`hf-bis eval`."""

from typing import Any

import click

from hf_bis.cli.scoring import make_job, say_where, scoring_options, share_scoring

_SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command("eval")
@scoring_options
@click.option("--threshold", type=click.FloatRange(0, 1), help="By default the model's saved threshold.")
@click.option("--tune-on", type=_SHARE, help="Tune the threshold on this share of the questions; judge the others.")
@click.option(
    "--protocol",
    type=click.Choice(["standard", "authors"]),
    default="standard",
    help="authors: images pasted into a grid, and the threshold tuned on the test set.",
)
@click.option("--compare", metavar="SCORES", help="Another run's folder, for differences with paired intervals.")
def evaluate(
    threshold: float | None, tune_on: float | None, protocol: str, compare: str | None, **options: Any
) -> None:
    """Measure how well a model tells right steps from wrong ones.

    DATA is VisualProcessBench, ProcessBench or any rollouts. Without MODEL it is an earlier run's folder, whose
    scores are used again.
    """
    from hf_bis.judging.evaluating import Evaluator

    job = make_job("eval", options, protocol)
    evaluator = Evaluator(job, threshold, tune_on, compare, options["report"], options["seed"])
    share_scoring(job)
    click.echo(evaluator.run())
    say_where(job)
