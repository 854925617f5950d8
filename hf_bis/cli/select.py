"""`hf-bis select`."""

import sys
from typing import Any

import click

from hf_bis.cli.options import OWN_PROCESS, READING, given, reading_options

_PLAN = ("fraction", "count", "strategy", "alpha", "ties", "seed", "per_source")


class _NoPandas:
    """pyarrow imports pandas, in every process, only to ask whether a list is a Series: a tenth of the run time."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


@click.command()
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option("--fraction", type=float, help="Share of each source to keep, such as 0.25.")
@click.option("--count", type=int, help="Number of rollouts to keep from each source, instead of a fraction.")
@click.option("--output", metavar="PATH", help="A .parquet, .jsonl or .jsonl.gz file. Its recipe is written beside it.")
@click.option("--format", type=click.Choice(["hf-bis", "mmprm", "stepwise"]), default="hf-bis")
@click.option("--strategy", type=click.Choice(["bis", "mixed", "low-mc", "random", "reliable"]), default="bis")
@click.option("--alpha", type=float, default=0.05, help="The constant in the BIS formula.")
@click.option("--ties", type=click.Choice(["hash", "first"]), default="hash", help="Seeded hash, or input order.")
@click.option("--seed", type=int, default=0)
@click.option("--per-source/--overall", default=True, help="Rank within each source, or across all of them.")
@click.option("--labels", type=click.Choice(["hard", "soft"]), default="hard", help="Labels in the mmprm format.")
@click.option("--label-threshold", type=float, default=0.0, help="A hard label is 1 above this MC score.")
@reading_options
@click.option("--streaming", is_flag=True, default=None, help="Read a Hub dataset twice instead of downloading it.")
@click.option("--on-invalid", type=click.Choice(["error", "skip"]), help="For malformed rows.  [default: error]")
@click.option("--num-proc", type=click.IntRange(1), help="Files to read at once. By default one per core.")
@click.option("--recipe", metavar="FILE", help="Rebuild the subset that this recipe describes.")
@click.option("--report", metavar="FILE", help="Write an HTML report.")
@click.option("--push-to-hub", metavar="REPO", help="Publish the subset as a config of this dataset repo.")
@click.option("--config-name", "push_config", metavar="NAME", help="Config to push. By default like bis-25.")
@click.option("--public/--private", default=None, help="Visibility. A new repo is private by default.")
@click.option("--embed-images/--no-embed-images", default=True, help="Whether the pushed rows hold their images.")
def select(inputs: tuple[str, ...], recipe: str | None, push_to_hub: str | None, **options: Any) -> None:
    """Keep the most informative rollouts.

    INPUT is a Hub id, file, folder, glob, zip file or saved dataset.
    """
    from hf_bis.curation.pools import FilePool
    from hf_bis.curation.strategies import Plan
    from hf_bis.data.formats.writers import Output
    from hf_bis.data.recipe import read_recipe
    from hf_bis.data.sources.corpus import Corpus
    from hf_bis.data.sources.overwriting import refuse_overwriting
    from hf_bis.data.sources.splits import RECIPE_SUFFIX
    from hf_bis.io.atomic import output_path
    from hf_bis.selection.selection import Selection, rebuild_selection

    output, report = options["output"], options["report"]
    if not (inputs or recipe):
        raise click.UsageError("Give at least one INPUT, or --recipe.")
    if not (output or report or push_to_hub):
        raise click.UsageError("Give --output, --report or --push-to-hub.")
    taken = [output_path(name).resolve() for name in (output, f"{output}{RECIPE_SUFFIX}")] if output else []
    if report and output_path(report).resolve() in taken:
        raise click.UsageError("--report names the output or its recipe.")
    reading = given(options, *READING, "streaming", "on_invalid", "num_proc")
    writing = {name: options[name] for name in ("format", "labels", "label_threshold")}
    private = None if options["public"] is None else not options["public"]
    if recipe:
        typed = [name for name in options if click.get_current_context().get_parameter_source(name).name != "DEFAULT"]  # type: ignore[union-attr]
        if clash := [name for name in _PLAN if name in typed]:
            raise click.UsageError(f"--recipe fixes the selection, so --{clash[0].replace('_', '-')} cannot be given.")
        writing |= {name: value for name, value in read_recipe(recipe).get("output", {}).items() if name not in typed}
    # Whatever can be refused is refused before the corpus is read.
    if output:
        Output(output_path(output), **writing)
    if push_to_hub:
        from hf_bis.io.repo import Repo

        Repo(push_to_hub, "dataset", private=private)
    elif not report and click.get_current_context().obj == OWN_PROCESS:
        sys.meta_path.insert(0, _NoPandas())
    if recipe:
        selection = rebuild_selection(recipe, list(inputs) or None, **reading)
    else:
        plan, corpus = Plan(**{name: options[name] for name in _PLAN}), Corpus(inputs, **reading)
        for path in filter(None, (output, report)):
            refuse_overwriting(path, corpus.local_paths)
        selection = Selection(FilePool(corpus), plan)
    if output:
        selection.write(output, **writing)
    if report:
        selection.write_report(report)
    click.echo(selection.summary)
    if push_to_hub:
        commit = selection.push_to_hub(
            push_to_hub, options["push_config"], private=private, embed_images=options["embed_images"]
        )
        click.echo(f"Pushed to {commit.repo_url}")
