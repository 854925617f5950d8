"""`hf-bis select`."""

from typing import Any

import click

from hf_bis.cli.options import READING, given, reading_options

_PLAN = ("fraction", "count", "strategy", "alpha", "ties", "seed", "per_source", "deduplicate")


def _kept_columns(_context: Any, _option: Any, names: str | None) -> list[str] | bool | None:
    return None if names is None else names == "all" or [name.strip() for name in names.split(",")]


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
@click.option("--exclude", metavar="BENCHMARK", multiple=True, help="Leave out its questions. Repeatable.")
@click.option("--deduplicate", is_flag=True, help="Leave out exact copies of a rollout.")
@click.option("--labels", type=click.Choice(["hard", "soft"]), default="hard", help="Labels in the mmprm format.")
@click.option("--label-threshold", type=float, default=0.0, help="For mmprm and stepwise: 1 above this MC score.")
@reading_options
@click.option("--keep-columns", metavar="A,B|all", callback=_kept_columns, help="Further columns to keep.")
@click.option("--streaming", is_flag=True, default=None, help="Read a Hub dataset twice instead of downloading it.")
@click.option("--on-invalid", type=click.Choice(["error", "skip"]), help="For malformed rows.  [default: error]")
@click.option("--num-proc", type=click.IntRange(1), help="Processes that read. By default one per core.")
@click.option("--recipe", metavar="FILE", help="Rebuild the subset that this recipe describes.")
@click.option("--report", metavar="FILE", help="Write an HTML report.")
@click.option("--push-to-hub", metavar="REPO", help="Publish the subset as a config of this dataset repo.")
@click.option("--config-name", "push_config", metavar="NAME", help="Config to push. By default like bis-25.")
@click.option("--public/--private", default=None, help="Visibility. A new repo is private by default.")
@click.option(
    "--embed-images/--no-embed-images",
    default=None,
    help="Whether rows hold their images. By default only pushed ones do.",
)
def select(inputs: tuple[str, ...], recipe: str | None, push_to_hub: str | None, **options: Any) -> None:
    """Keep the most informative rollouts.

    INPUT is a Hub id, file, folder, glob, zip file or saved dataset.
    """
    from hf_bis.curation.pools import FilePool
    from hf_bis.curation.strategies import Plan
    from hf_bis.data.formats.outputs import Output
    from hf_bis.data.provenance import RECIPE_SUFFIX, read_recipe
    from hf_bis.data.sources.corpus import Corpus
    from hf_bis.data.sources.finding import find_inputs
    from hf_bis.data.sources.options import ReadOptions
    from hf_bis.data.sources.overwriting import refuse_overwriting
    from hf_bis.io.atomic import output_path
    from hf_bis.selection.selecting import rebuild, select_from

    output, report, embed = options["output"], options["report"], options["embed_images"]
    if not (inputs or recipe):
        raise click.UsageError("Give at least one INPUT, or --recipe.")
    if not (output or report or push_to_hub):
        raise click.UsageError("Give --output, --report or --push-to-hub.")
    taken = [output_path(name).resolve() for name in (output, f"{output}{RECIPE_SUFFIX}")] if output else []
    if report and output_path(report).resolve() in taken:
        raise click.UsageError("--report names the output or its recipe.")
    reading = ReadOptions(**given(options, *READING, "keep_columns", "streaming", "on_invalid", "num_proc"))
    writing = {name: options[name] for name in ("format", "labels", "label_threshold")}
    writing["embed_images"] = bool(embed)
    private = None if options["public"] is None else not options["public"]
    if stored := recipe and read_recipe(recipe):
        typed = [name for name in options if click.get_current_context().get_parameter_source(name).name != "DEFAULT"]  # type: ignore[union-attr]
        if clash := [name for name in (*_PLAN, "exclude") if name in typed]:
            raise click.UsageError(f"--recipe fixes the selection, so --{clash[0].replace('_', '-')} cannot be given.")
        writing |= {name: getattr(stored.output, name) for name in writing if stored.output and name not in typed}
    # Whatever can be refused is refused before the corpus is read.
    if output:
        Output(output_path(output), **writing)
    if push_to_hub:
        from hf_bis.io.repo import Repo

        Repo(push_to_hub, "dataset", private=private)
    if stored:
        selection = rebuild(stored, list(inputs) or None, reading)
    else:
        plan, corpus = Plan(**{name: options[name] for name in _PLAN}), Corpus(find_inputs(inputs, reading), reading)
        for path in filter(None, (output, report)):
            refuse_overwriting(path, corpus.stamps)
        selection = select_from(FilePool(corpus), plan, options["exclude"] or None)
    if output:
        selection.write(output, **writing)
    if report:
        selection.write_report(report)
    click.echo(f"{selection.summary}\n\n{selection.fractions}")
    if push_to_hub:
        commit = selection.push_to_hub(
            push_to_hub, options["push_config"], private=private, embed_images=embed is not False
        )
        click.echo(f"Pushed to {commit.repo_url}")
