"""`hf-bis rerank`."""

from pathlib import Path
from typing import Any

import click

from hf_bis.cli.scoring import scored_problems, scoring_options


@click.command()
@scoring_options
@click.option(
    "--rule",
    type=click.Choice(["mean", "min", "last", "product", "log-odds"]),
    default="mean",
    help="How a candidate's step scores combine.",
)
def rerank(rule: Any, **options: Any) -> None:
    """Choose the best of each problem's candidate solutions.

    DATA holds problems with `solutions_splits` or `completions`. Without MODEL, the step scores saved in DATA, or in
    an earlier run's folder, are used.
    """
    import msgspec

    from hf_bis.evaluation.best_of_n import accuracy_curves
    from hf_bis.evaluation.choices import choose
    from hf_bis.io.atomic import whole_file, write_json

    problems, _, folder = scored_problems("rerank", options, check=lambda _: None)
    choices, outcomes = choose(problems, rule)
    lines = msgspec.json.Encoder().encode_lines(choices)
    if folder:
        if (folder / "choices.jsonl").resolve() == Path(options["arguments"][-1]).resolve():
            raise click.UsageError("The output would overwrite the input; choose another --output.")
        for outdated in ("accuracy.json", "accuracy.png"):
            (folder / outdated).unlink(missing_ok=True)
        with whole_file(folder / "choices.jsonl") as path:
            path.write_bytes(lines)
        click.echo(f"Results are in {folder}", err=True)
    if not outcomes:
        click.echo(f"Ranked {len(choices):,} problems; none has labels or an answer." if folder else lines.rstrip())
        return
    curves = accuracy_curves(outcomes, options["seed"])
    click.echo(f"{curves}\nRule: {rule}.")
    if folder:
        from hf_bis.report.figures import curves_figure

        write_json(folder / "accuracy.json", {"rule": rule, **vars(curves)})
        with whole_file(folder / "accuracy.png") as path:
            path.write_bytes(
                curves_figure(curves.sizes, curves.accuracy, xlabel="candidates (N)", ylabel="accuracy (%)")
            )
