"""`hf-bis demo`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import click


@click.command()
@click.option("--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="Folder to write.")
@click.option("--seed", type=click.IntRange(0), default=0)
def demo(output: Path, seed: int) -> None:
    """Annotate, select, train, rerank and solve on a small drawn task, in minutes on a CPU."""
    from hf_bis.errors import require_extra

    require_extra("train")
    from hf_bis.study.demo import run_demo

    with redirect_stdout(sys.stderr):
        result = run_demo(output, lambda text: click.echo(text, err=True), seed=seed)
    click.echo(result)
