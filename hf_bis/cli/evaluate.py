"""`hf-bis eval`."""

from typing import TYPE_CHECKING, Any

import click

from hf_bis.cli.scoring import scored_problems, scoring_options
from hf_bis.errors import InputError
from hf_bis.io.text_table import format_table

if TYPE_CHECKING:
    from hf_bis.data.problems import Problem

_SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command("eval")
@scoring_options
@click.option("--threshold", type=click.FloatRange(0, 1), help="By default the model's saved threshold.")
@click.option("--tune-on", type=_SHARE, help="Tune the threshold on this share of the questions; judge the others.")
@click.option(
    "--protocol",
    type=click.Choice(["standard", "authors"]),
    help="authors: images pasted into a grid, and the threshold tuned on the test set.  [default: standard]",
)
@click.option("--compare", metavar="SCORES", help="Another run's folder, for differences with paired intervals.")
def evaluate(
    threshold: float | None, tune_on: float | None, protocol: str | None, compare: str | None, **options: Any
) -> None:
    """Measure how well a model tells right steps from wrong ones.

    DATA is VisualProcessBench, ProcessBench or any rollouts. Without MODEL it is an earlier run's folder, whose
    scores are used again.
    """
    from hf_bis.evaluation import benchmark
    from hf_bis.evaluation.runs import load_scored
    from hf_bis.io.atomic import write_json

    if threshold is not None and tune_on:
        raise click.UsageError("Give --threshold or --tune-on, not both.")
    other = load_scored(compare) if compare else None
    problems, run, folder = scored_problems("eval", options, check=_has_labels, authors_protocol=protocol == "authors")

    def judge(scored: list["Problem"], record: dict[str, Any]) -> benchmark.Judged:
        saved = "the model's saved threshold" if "threshold" in record else "the default"
        value, origin = (record.get("threshold", 0.5), saved) if threshold is None else (threshold, "given")
        on_test = protocol == "authors" and threshold is None
        return benchmark.Judged(scored, benchmark.ThresholdChoice(value, origin, tune_on, on_test, options["seed"]))

    judged = judge(problems, run)
    evaluation = benchmark.evaluate(judged)
    results: dict[str, Any] = {"protocol": run.get("protocol", "standard"), **vars(evaluation)}
    click.echo(evaluation)
    if results["protocol"] == "authors":
        click.echo("Scored by the authors' protocol: <imageN> tags removed, and images pasted into one grid.")
    if other:
        benchmark.check_comparable(problems, other[0])
        difference = benchmark.evaluate(judged, minus=judge(*other))
        results["difference"] = {"metrics": difference.metrics, "per_source": difference.per_source}
        rows = [(name, str(estimate)) for name, estimate in difference.rows()]
        click.echo(f"\n{format_table([(f'minus {compare}', 'points [95% paired interval]'), *rows])}")
    if folder:
        write_json(folder / "metrics.json", results)
        click.echo(f"Results are in {folder}", err=True)


def _has_labels(problem: "Problem") -> None:
    if problem.step_labels is None:
        raise InputError(f"{problem.name} has no step labels. For Best-of-N candidates, use hf-bis rerank.")
