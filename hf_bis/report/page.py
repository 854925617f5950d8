"""The report: one HTML file with no script and no outside resource."""

from typing import TYPE_CHECKING

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_bis.data.recipe import public_recipe
from hf_bis.io.atomic import StrPath, write_text
from hf_bis.report.histograms import BINS, histograms
from hf_bis.report.samples import sample_rollouts

if TYPE_CHECKING:
    from hf_bis.selection.selection import Selection


def write_report(selection: "Selection", path: StrPath) -> None:
    """See `Selection.write_report`."""
    templates = Environment(
        loader=PackageLoader("hf_bis.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["log_share"] = lambda count, most: float(np.log1p(count) / np.log1p(most))
    total, per_source = histograms(selection)
    page = templates.get_template("report.html").render(
        name=selection.name,
        summary=selection.summary,
        recipe=public_recipe(selection.recipe),
        bins=BINS,
        total=total,
        per_source=per_source,
        samples=sample_rollouts(selection),
    )
    write_text(path, page)
