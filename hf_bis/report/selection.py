"""The report of a selection."""

from hf_bis.curation.subset import Subset
from hf_bis.data.provenance import public
from hf_bis.io.atomic import StrPath
from hf_bis.report.histograms import BINS, histograms
from hf_bis.report.page import write_page
from hf_bis.report.samples import sample_rollouts


def write_selection_report(selection: Subset, path: StrPath) -> None:
    """See `Selection.write_report`."""
    total, per_source = histograms(selection)
    write_page(
        "selection.html",
        path,
        name=selection.name,
        summary=selection.summary,
        recipe=public(selection.record),
        fractions=selection.fractions,
        bins=BINS,
        total=total,
        per_source=per_source,
        samples=sample_rollouts(selection),
    )
