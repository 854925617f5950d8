"""`select`, and `rebuild_selection`, which selects again by a recipe."""

import dataclasses
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_bis.curation.exclusion import find_exclusion
from hf_bis.curation.formula import DEFAULT_ALPHA
from hf_bis.curation.pools import FilePool, Pool
from hf_bis.curation.strategies import Plan, Strategy, Ties
from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.formats.other_columns import KeepColumns
from hf_bis.data.provenance import Recipe, as_recipe, read_recipe
from hf_bis.data.sources.corpus import Corpus
from hf_bis.data.sources.finding import Inputs, find_inputs, is_inputs
from hf_bis.data.sources.options import OnInvalid, ReadOptions
from hf_bis.errors import InputError
from hf_bis.io.atomic import StrPath
from hf_bis.selection.selection import Selection

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset


def select(
    rollouts: "Dataset | IterableDataset | Inputs",
    fraction: float | None = None,
    *,
    count: int | None = None,
    strategy: Strategy = "bis",
    alpha: float = DEFAULT_ALPHA,
    ties: Ties = "hash",
    seed: int = 0,
    per_source: bool = True,
    exclude: Any = None,
    deduplicate: bool = False,
    config_name: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    streaming: bool = False,
    images: StrPath | None = None,
    columns: ColumnMap | None = None,
    keep_columns: KeepColumns = False,
    on_invalid: OnInvalid = "error",
    num_proc: int | None = None,
) -> Selection:
    """Keep the best rollouts of each source.

    The options from `config_name` on are those of `load_rollouts`, and apply to a path.

    Args:
        rollouts: A `Dataset` or `IterableDataset`, scored or not, or anything that `load_rollouts` takes.
        fraction: The share of usable rollouts to keep, rounded down and at least 1.
        count: A number of rollouts to keep instead.
        strategy: `bis`, `mixed`, `low-mc`, `random`, `reliable`, or a function from a row to a number (higher wins).
        alpha: The constant in the BIS formula.
        ties: Break ties by a seeded `hash` of each rollout's text, or take the `first` in input order.
        seed: The seed of that hash.
        per_source: Apply the fraction or count to each source, or with False to all rollouts together.
        exclude: Leave out the questions of a benchmark: a path, a Hub id, a `Dataset`, problems, or a list of them.
        deduplicate: Leave out exact copies of a rollout.
    """
    plan = Plan(fraction, count, strategy, alpha, ties, seed, per_source, bool(deduplicate))
    which = (config_name, split, revision, token, streaming)
    pool = open_pool(rollouts, ReadOptions(*which, images, columns, keep_columns, on_invalid, num_proc))
    selection = select_from(pool, plan, exclude, token)
    if strategy == "bis" and "bis" in (pool.features or ()) and hasattr(pool, "shown"):
        stored = pool.shown.select_columns("bis").with_format(None)[int(selection.rows[0])]["bis"]
        if not np.isclose(stored or 0, selection.values[selection.rows[0]]):
            warnings.warn(
                f"The column bis was not computed with alpha={alpha}, which this selection uses.", stacklevel=2
            )
    return selection


def select_from(pool: Pool, plan: Plan, exclude: Any, token: str | bool | None = None) -> Selection:
    """`select`, after its first pass."""
    selection = Selection(pool, plan, None if exclude is None else find_exclusion(pool, exclude, token))
    selection.check_sources()
    return selection


def open_pool(rollouts: Any, options: ReadOptions) -> Pool:
    """Make the first pass over a dataset, a stream, or whatever `load_rollouts` takes."""
    if is_inputs(rollouts):
        return FilePool(Corpus(find_inputs(rollouts, options), options))
    from hf_bis.curation.dataset_pools import pool_of

    defaults = vars(ReadOptions(token=options.token, recipe=options.recipe))
    if given := [name for name, value in vars(options).items() if value != defaults[name]]:
        raise InputError(f"{given[0]} applies only to a path. For a dataset, pass it to load_rollouts first.")
    return pool_of(rollouts)


def rebuild_selection(
    recipe: StrPath | dict[str, Any],
    rollouts: "Dataset | IterableDataset | Inputs | None" = None,
    *,
    strategy: Strategy | None = None,
    images: StrPath | None = None,
    token: str | bool | None = None,
    streaming: bool = False,
    num_proc: int | None = None,
) -> Selection:
    """Make the subset that a recipe describes, and raise unless it is the very same one.

    The options from `images` on are those of `load_rollouts`. A recipe's own image root is never used.

    Args:
        recipe: A `.recipe.json` file, or a selection's `recipe`.
        rollouts: The corpus, if it has moved or was changed after loading. By default the recipe's inputs.
        strategy: The function of a custom selection.
    """
    stored = as_recipe(recipe, "that was given") if isinstance(recipe, dict) else read_recipe(recipe)
    return rebuild(
        stored, rollouts, ReadOptions(token=token, streaming=streaming, images=images, num_proc=num_proc), strategy
    )


def rebuild(recipe: Recipe, rollouts: Any, options: ReadOptions, strategy: Strategy | None = None) -> Selection:
    """`rebuild_selection`, with its options in one object."""
    parameters = {"deduplicate": False} | recipe.select | ({"strategy": strategy} if strategy else {})
    if unknown := parameters.keys() ^ {field.name for field in dataclasses.fields(Plan)}:
        raise InputError(f"The recipe's parameters lack or misspell {min(unknown)!r}.")
    if str(parameters["strategy"]).startswith("custom:"):
        raise InputError("This subset was chosen by a function of your own; pass it as strategy=.")
    if rollouts is None:
        rollouts = [each.repo_id or each.path for each in recipe.inputs]
        if not rollouts or None in rollouts:
            raise InputError("The recipe's rollouts did not all come from files; pass them as the second argument.")
    if is_inputs(rollouts):
        read = {name: getattr(recipe.read, name) for name in ("columns", "on_invalid", "keep_columns")}
        given = {name: value for name, value in vars(options).items() if value != getattr(ReadOptions(), name)}
        options = dataclasses.replace(ReadOptions(recipe=recipe), **read | given)
    selection = Selection(open_pool(rollouts, options), Plan(**parameters), recipe.exclude)  # type: ignore[arg-type]
    _check_same(recipe, selection.record)
    return selection


def _check_same(then: Recipe, now: Recipe) -> None:
    advice = "If the dataset was filtered or edited after loading, pass that dataset."
    for part, cause in (("corpus", "The rollouts are not those"), ("subset", "The subset is not the one")):
        old, new = getattr(then, part), getattr(now, part)
        if (old.rows, old.digest, old.content or new.content) != (new.rows, new.digest, new.content):
            how = f"{new.rows:,} rows against {old.rows:,}" if old.rows != new.rows else "their content differs"
            raise InputError(f"{cause} in the recipe: {how}. {advice}")
    old_files, new_files = ([file for each in recipe.inputs for file in each.files] for recipe in (then, now))
    hashes = {(file.name, file.xxh3_128) for file in old_files}
    names = {file.name for file in old_files if file.xxh3_128}
    if changed := [
        file.name
        for file in new_files
        if file.xxh3_128 and file.name in names and (file.name, file.xxh3_128) not in hashes
    ]:
        raise InputError(f"The rollouts are not those in the recipe: {changed[0]} has changed.")
