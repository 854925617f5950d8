"""`select`: the best rollouts of each source, with their story."""

import warnings
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_bis.curation.formula import DEFAULT_ALPHA
from hf_bis.curation.pools import Pool, open_pool, scored
from hf_bis.curation.strategies import STRATEGIES, Cut, Plan, Strategy, Ties
from hf_bis.curation.summary import HARD_LABELS_NOTE, Summary, summarize
from hf_bis.data import recipe as recipes
from hf_bis.data.formats.writers import Format, Labels, Output, write_rollouts
from hf_bis.data.sources.overwriting import refuse_overwriting
from hf_bis.data.sources.splits import RECIPE_SUFFIX
from hf_bis.data.sources.subsets import remember_roots
from hf_bis.data.validation import count_reasons, describe_counts
from hf_bis.errors import InputError
from hf_bis.images.references import RootSpec
from hf_bis.io.atomic import StrPath, output_path
from hf_bis.version import __version__

if TYPE_CHECKING:
    from datasets import Dataset
    from huggingface_hub import CommitInfo


class Selection:
    """The result of `select`.

    Attributes:
        indices: The positions of the kept rows in the input, ascending.
        kept: For each input row, whether it was kept.
        plan: The parameters.
        pool: The rows that were drawn from.
        values: What each input row is worth under the strategy; NaN for an unusable one.
    """

    def __init__(self, pool: Pool, plan: Plan) -> None:
        self.pool, self.plan = pool, plan
        profile, usable = pool.profile, pool.profile.usable
        if left_out := count_reasons(profile.reason):
            if not usable.any():
                raise InputError(f"None of the rollouts is usable: {describe_counts(left_out)}.")
            warnings.warn(f"Unusable rollouts left out: {describe_counts(left_out)}.", stacklevel=3)
        if not profile.graded and plan.strategy in ("bis", "reliable"):
            warnings.warn(HARD_LABELS_NOTE, stacklevel=3)
        self.values = np.where(usable, self._values(), np.nan)
        self.kept = np.zeros(len(usable), dtype=bool)
        self._cuts: dict[str | None, Cut] = {}
        groups: dict[Any, np.ndarray] = profile.by_source() if plan.per_source else {None: np.arange(len(usable))}
        for name, rows in groups.items():
            if usable[rows].any():
                chosen, self._cuts[name] = plan.choose(profile, self.values, rows[usable[rows]])
                self.kept[chosen] = True
        self.rows = np.flatnonzero(self.kept)
        self.indices: list[int] = self.rows.tolist()

    @cached_property
    def dataset(self) -> "Dataset":
        """The kept rows in input order, with the BIS columns."""
        return self.pool.dataset(self.rows, self.plan.alpha, self.pool.origin | {"selected_by": self.recipe})

    @cached_property
    def summary(self) -> Summary:
        """Statistics of all rows against the kept ones, per source and in total."""
        return summarize(self.pool.profile, self.values, self.kept, self._cuts, self.pool.origin.get("skipped", 0))

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """The inputs, their hashes and the parameters, from which `rebuild_selection` makes the same subset."""
        profile, origin = self.pool.profile, self.pool.origin
        parameters = {field.name: getattr(self.plan, field.name) for field in fields(Plan)}
        parameters = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in parameters.items()
        }
        if callable(self.plan.strategy):
            parameters["strategy"] = f"custom:{getattr(self.plan.strategy, '__name__', 'function')}"
        return {
            "format_version": recipes.FORMAT_VERSION,
            "hf_bis_version": __version__,
            "inputs": origin.get("inputs", []),
            "read": origin.get("read", {}),
            "select": parameters,
            "corpus": {"rows": len(self.kept), "digest": profile.digest(slice(None))},
            "subset": {"rows": len(self), "digest": profile.digest(self.rows)},
        }

    @property
    def name(self) -> str:
        """A short name, such as `bis-25`."""
        strategy = "custom" if callable(self.plan.strategy) else self.plan.strategy
        return f"{strategy}-{self.plan.fraction * 100:g}" if self.plan.fraction else f"{strategy}-n{self.plan.count}"

    def write(
        self, path: StrPath, *, format: Format = "hf-bis", labels: Labels = "hard", label_threshold: float = 0.0
    ) -> None:
        """Write the kept rows, and their recipe beside them as `<path>.recipe.json`. No image is opened.

        Args:
            path: A `.parquet`, `.jsonl` or `.jsonl.gz` file.
            format: `hf-bis` for rollout rows, `mmprm` for the paper's authors' trainer, or `stepwise` for TRL.
            labels: For mmprm, `hard` writes 0 and 1 and `soft` the MC scores.
            label_threshold: A hard label is 1 when the MC score is above this.
        """
        output = Output(output_path(path), format, labels, label_threshold)
        refuse_overwriting(output.path, self.pool.local_paths)
        parts = self.pool.written_parts(self.rows)
        if format == "hf-bis":
            parts = [partial(scored, part, self.plan.alpha) for part in parts]
        recipe_path = Path(f"{output.path}{RECIPE_SUFFIX}")
        unpacked = write_rollouts(parts, output, self.pool.num_proc, outdated=recipe_path)
        written = {"format": format, "labels": labels, "label_threshold": label_threshold}
        recipes.write_recipe(recipe_path, self.recipe | {"output": written})
        roots = {pair for pair in self.pool.image_roots(self.rows) if pair[0] not in unpacked}
        roots |= {(source, RootSpec(str(output.path.resolve().parent))) for source in unpacked}
        remember_roots(output.path, roots, keeps_sources=format != "mmprm")

    def write_report(self, path: StrPath) -> None:
        """Write one offline HTML page with the summary, histograms and sample rollouts."""
        from hf_bis.report.page import write_report

        refuse_overwriting(path, self.pool.local_paths)
        write_report(self, path)

    def push_to_hub(self, repo_id: str, config_name: str | None = None, **push_options: Any) -> "CommitInfo":
        """Publish the kept rows as one config of a dataset repo, with their images, recipe and card.

        Args:
            repo_id: The dataset repo. A new one is private unless `private=False`.
            config_name: By default the selection's name, such as `bis-25`.
            **push_options: `embed_images=False` for the light form; `private`, `token`, `revision`, `split` and
                `max_shard_size`.
        """
        from hf_bis.hub.subsets import push_selection

        return push_selection(self, repo_id, config_name or self.name, **push_options)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Selection({self.name}: {len(self):,} of {len(self.kept):,} rollouts)"

    def _repr_html_(self) -> str:
        return f"<p><b>Selection {self.name}</b></p>{self.summary._repr_html_()}"

    def _values(self) -> np.ndarray:
        profile, strategy = self.pool.profile, self.plan.strategy
        terms = profile.terms(self.plan.alpha)
        if not callable(strategy):
            return STRATEGIES[strategy](profile, terms)
        values, usable = np.full(len(profile.usable), np.nan), np.flatnonzero(profile.usable)
        for index, row in zip(usable, self.pool.records(usable), strict=True):
            value = strategy(row | {name: float(column[index]) for name, column in terms._asdict().items()})
            if value is None or np.isnan(value):
                raise InputError(f"The scoring function returned {value} for row {index} (id {row['id']}).")
            values[index] = value
        return values


def select(
    rollouts: Any,
    fraction: float | None = None,
    *,
    count: int | None = None,
    strategy: Strategy = "bis",
    alpha: float = DEFAULT_ALPHA,
    ties: Ties = "hash",
    seed: int = 0,
    per_source: bool = True,
    **load_options: Any,
) -> Selection:
    """Keep the best rollouts of each source.

    Args:
        rollouts: A `Dataset` or `IterableDataset`, scored or not, or anything that `load_rollouts` takes.
        fraction: The share of usable rollouts to keep, rounded down and at least 1.
        count: A number of rollouts to keep instead.
        strategy: `bis`, `mixed`, `low-mc`, `random`, `reliable`, or a function from a row to a number (higher wins).
        alpha: The constant in the BIS formula.
        ties: Break ties by a seeded `hash` of each rollout's text, or take the `first` in input order.
        seed: The seed of that hash.
        per_source: Apply the fraction or count to each source, or with False to all rollouts together.
        **load_options: For a path, the options of `load_rollouts`.
    """
    plan = Plan(fraction, count, strategy, alpha, ties, seed, per_source)
    selection = Selection(open_pool(rollouts, **load_options), plan)
    if strategy == "bis" and hasattr(rollouts, "cache_files") and "bis" in rollouts.column_names:
        row = selection.indices[0]
        if not np.isclose(rollouts.select_columns("bis").with_format(None)[row]["bis"] or 0, selection.values[row]):
            warnings.warn(
                f"The column bis was not computed with alpha={alpha}, which this selection uses.", stacklevel=2
            )
    return selection


def rebuild_selection(recipe: StrPath | dict[str, Any], rollouts: Any = None, **options: Any) -> Selection:
    """Make the subset that a recipe describes, and raise unless it is the very same one.

    Args:
        recipe: A `.recipe.json` file, or a selection's `recipe`.
        rollouts: The corpus, if it has moved or was changed after loading. By default the recipe's inputs.
        **options: `images`, `token`, or the `strategy` function of a custom selection.
    """
    stored = recipe if isinstance(recipe, dict) else recipes.read_recipe(recipe)
    if unknown := stored["select"].keys() ^ {field.name for field in fields(Plan)}:
        raise InputError(f"The recipe's parameters lack or misspell {min(unknown)!r}.")
    if str(stored["select"]["strategy"]).startswith("custom:") and "strategy" not in options:
        raise InputError("This subset was chosen by a function of your own; pass it as strategy=.")
    if rollouts is None:
        if not stored["inputs"]:
            raise InputError("The recipe's rollouts did not come from files; pass them as the second argument.")
        rollouts = [each.get("repo_id") or each["path"] for each in stored["inputs"]]
        pinned = ("revision", "config_name", "split")
        options = {key: each[key] for each in stored["inputs"] for key in pinned if key in each} | options
    # A recipe may come from someone else, so its image root is never used.
    read = {key: stored["read"][key] for key in ("columns", "on_invalid") if key in stored["read"]}
    selection = select(rollouts, **stored["select"] | (options if hasattr(rollouts, "features") else read | options))
    for part, cause in (("corpus", "The rollouts are not those"), ("subset", "The subset is not the one")):
        if selection.recipe[part] != stored[part]:
            raise InputError(
                f"{cause} in the recipe: {selection.recipe[part]['rows']:,} rows with digest "
                f"{selection.recipe[part]['digest']}, against {stored[part]['rows']:,} with {stored[part]['digest']}. "
                "If the dataset was filtered or edited after loading, pass that dataset."
            )
    return selection
