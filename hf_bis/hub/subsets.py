"""Publishes a selection with its recipe and its figure."""

import json
from functools import partial
from typing import TYPE_CHECKING, Any

from huggingface_hub import CommitInfo

from hf_bis.curation.pools import scored
from hf_bis.data.recipe import public_recipe
from hf_bis.data.sources.splits import RECIPE_SUFFIX
from hf_bis.hub.datasets import push_tables
from hf_bis.report.figures import selection_figure

if TYPE_CHECKING:
    from hf_bis.selection.selection import Selection


def push_selection(selection: "Selection", repo_id: str, config_name: str, **options: Any) -> CommitInfo:
    """See `Selection.push_to_hub`."""
    recipe = public_recipe(selection.recipe)

    def extra_files() -> dict[str, bytes]:
        return {RECIPE_SUFFIX: json.dumps(recipe, indent=2).encode(), ".png": selection_figure(selection)}

    facts = {"inputs": recipe["inputs"], "rows": len(selection), "recipe": recipe, "summary": selection.summary}
    tables = partial(scored, partial(selection.pool.tables, selection.rows), selection.plan.alpha)
    return push_tables(tables, repo_id, config_name, extra_files, facts, **options)
