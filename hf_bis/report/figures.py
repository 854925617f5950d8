"""Figures as PNG bytes. They use no pyplot, so they leave the user's matplotlib state alone."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import astuple

import numpy as np
from matplotlib.figure import Figure

from hf_bis.curation.subset import Subset
from hf_bis.evaluation.best_of_n import AccuracyCurves
from hf_bis.evaluation.intervals import Estimate
from hf_bis.report.histograms import BINS, histograms

_ALL, _KEPT, _COVERAGE = "#c5ccd6", "#2563eb", "#c2410c"


def selection_figure(selection: Subset) -> bytes:
    """The three histograms over all sources, with coverage."""
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, histogram in zip(figure.subplots(1, 3), histograms(selection)[0], strict=True):
        width = histogram.top / BINS
        centres = (np.arange(BINS) + 0.5) * width
        axes.bar(centres, histogram.all, width * 0.9, color=_ALL, label="all", log=True)
        axes.bar(centres, histogram.kept, width * 0.9, color=_KEPT, label="kept")
        axes.set(xlabel=histogram.title, ylabel="rollouts", ylim=(0.5, None))
        share = axes.twinx()
        share.plot(centres, histogram.coverage, "o", color=_COVERAGE, markersize=4, label="coverage (kept / all)")
        share.set(ylim=(-0.05, 1.05))
        share.tick_params(colors=_COVERAGE)
    figure.legend(handles=[*axes.containers, *share.lines], loc="outside upper center", ncols=3, frameon=False)
    return _png(figure)


def accuracy_figure(curves: AccuracyCurves) -> bytes:
    """Each method's accuracy against the number of candidates."""
    return curves_figure(curves.sizes, curves.accuracy, xlabel="candidates (N)", ylabel="accuracy (%)")


def curves_figure(
    x: Sequence[float],
    curves: Mapping[str, Sequence[Estimate]],
    *,
    xlabel: str,
    ylabel: str,
    level: tuple[str, Estimate] | None = None,
) -> bytes:
    """Lines with their intervals against a logarithmic axis, and optionally one labelled horizontal `level`."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, estimates in curves.items():
        (line,) = axes.plot(x, [100 * each.value for each in estimates], marker="o", label=name.replace("$", r"\$"))
        low, high = ([100 * getattr(each, side) for each in estimates] for side in ("low", "high"))
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    if level:
        axes.axhline(100 * level[1].value, color="black", linestyle="--", label=level[0])
    axes.set(xscale="log", xlabel=xlabel, ylabel=ylabel)
    axes.set_xticks(x, [f"{each:g}" for each in x])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return _png(figure)


def cost_figure(points: Sequence[tuple[str, float, Estimate]]) -> bytes:
    """Accuracy against tokens, from a method's name, tokens and accuracy for each point. A method's are joined."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(each[0] for each in points):
        own = [(max(tokens, 1), *astuple(estimate)) for method, tokens, estimate in points if method == name]
        tokens, value, low, high = np.array(own).T
        errors = 100 * np.abs([value - low, high - value])
        axes.errorbar(tokens, 100 * value, errors, marker="o", capsize=3, elinewidth=0.8, label=name)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="generated tokens a problem", ylabel="accuracy (%)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
