"""`hf-bis study`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from hf_bis.cli.options import READING, given, json_object, reading_options


def _list_of(kind: Any) -> Any:
    return lambda context, option, text: [kind.convert(each.strip(), option, context) for each in text.split(",")]


@click.command()
@click.argument("inputs", nargs=-1, metavar="[ROLLOUTS...]")
@click.option("--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="Repeat to resume.")
@click.option("--eval-dataset", metavar="DATA", help="Labelled steps. By default a fifth of the rollouts' questions.")
@click.option("--eval-images", metavar="PATH", help="Folder or zip file of its images.")
@reading_options
@click.option("--strategies", default="bis,mixed,low-mc,random,reliable", callback=_list_of(click.STRING))
@click.option("--fractions", default="0.05,0.1,0.25,0.5,1", callback=_list_of(click.FLOAT), help="1 is all data.")
@click.option("--seeds", type=click.IntRange(1), default=5, help="How many seeds to run.")
@click.option("--student", type=click.Choice(["probe", "trainer"]), default="probe")
@click.option("--budget", type=click.Choice(["single-pass", "matched-updates"]), default="single-pass")
@click.option("--labels", type=click.Choice(["hard", "soft"]), default="hard")
@click.option("--backbone", metavar="NAME", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--backbone-kwargs", metavar="JSON", callback=json_object, help="Passed to from_backbone.")
@click.option("--training-arguments", metavar="JSON", callback=json_object, help="For the trainer student.")
@click.option("--text-only", is_flag=True, help="Show the student no images.")
@click.option("--cache", metavar="DIR", help="Folder for the probe's hidden states, to share between studies.")
def study(
    inputs: tuple[str, ...], seeds: int, eval_dataset: str | None, eval_images: str | None, **options: Any
) -> None:
    """Compare selection strategies and fractions by training on each subset.

    Without ROLLOUTS it runs on a simulated testbed whose true step labels are known.
    """
    from hf_bis.errors import require_extra

    require_extra("train")
    from hf_bis import load_problems, run_study
    from hf_bis.data.loading import open_rollouts
    from hf_bis.data.sources.options import ReadOptions

    reading = given(options, *READING)
    rollouts = open_rollouts(inputs, ReadOptions(**reading, purpose="training")) if inputs else None
    evaluation = load_problems(eval_dataset, images=eval_images) if eval_dataset else None
    with redirect_stdout(sys.stderr):
        result = run_study(rollouts, evaluation, seeds=range(seeds), **options)
    click.echo(result)
