"""The report: one HTML file with no script and no outside resource."""

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_bis.curation.subset import Subset
from hf_bis.data.provenance import public
from hf_bis.io.atomic import StrPath, write_text
from hf_bis.report.histograms import BINS, histograms
from hf_bis.report.samples import sample_rollouts


def write_report(selection: Subset, path: StrPath) -> None:
    """See `Selection.write_report`."""
    templates = Environment(
        loader=PackageLoader("hf_bis.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["log_share"] = lambda count, most: float(np.log1p(count) / np.log1p(most))
    templates.globals["zip"] = zip
    total, per_source = histograms(selection)
    page = templates.get_template("report.html").render(
        name=selection.name,
        summary=selection.summary,
        recipe=public(selection.record),
        fractions=selection.fractions,
        bins=BINS,
        total=total,
        per_source=per_source,
        samples=sample_rollouts(selection),
    )
    write_text(path, page)
