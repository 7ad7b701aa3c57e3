"""The trade between a head's size and its accuracy: what budget.json holds, and its table and plot."""

import numpy as np
from matplotlib.figure import Figure
from msgspec import Struct

from hcompile.verify import tables
from hcompile.verify.report import Interval, SetReport, Verdict

FORMAT_VERSION = 1


class Point(Struct, kw_only=True):
    bytes: int
    bits: dict[str, int]  # by matrix
    error: float  # on calibration images
    interval: Interval | None = None  # on the images that the search used
    verdict: Verdict | None = None


class Tradeoff(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    points: list[Point]
    chosen: int
    search_images: int
    held_out: SetReport  # of the chosen head, after any fine-tuning


def expected_drops(points: list[Point]) -> np.ndarray:
    """One point's mAP is too noisy to choose by, so one line fits the drop to the error that narrowing adds.

    A point whose own interval shows a loss keeps its own figure, if that is worse.
    """
    intervals = [point.interval or Interval(0, -np.inf, np.inf, 0) for point in points]
    change, low, high = np.array([(each.change, each.low, each.high) for each in intervals]).T
    squares = np.array([point.error for point in points]) ** 2
    added, weights = np.sqrt(squares - squares.min()), 1 / (high - low) ** 2
    slope = (weights * added * -change).sum() / max((weights * added**2).sum(), 1e-30)
    return np.maximum(max(slope, 0) * added, np.where(high < 0, -change, 0))


def tradeoff_table(tradeoff: Tradeoff) -> tables.Table:
    rows = [["", "bytes", "weight bits", "error", "mAP change (99%)"]]
    for number, point in enumerate(tradeoff.points):
        bits = " ".join(map(str, point.bits.values()))
        rows.append(
            [
                "chosen" * (number == tradeoff.chosen),
                f"{point.bytes:,}",
                bits,
                f"{point.error:.4f}",
                tables.change(point.interval),
            ]
        )
    return rows


def plot_tradeoff(tradeoff: Tradeoff) -> Figure:
    points = tradeoff.points
    sizes, intervals = [point.bytes / 1000 for point in points], [point.interval for point in points if point.interval]
    labelled = len(intervals) == len(points)
    figure = Figure((7, 5.5 if labelled else 3.5), layout="constrained")
    panels = figure.subplots(1 + labelled, sharex=True, squeeze=False)[:, 0]
    panels[0].plot(sizes, [point.error for point in points], marker="o", markersize=4)
    panels[0].set(ylabel="error against the float head", ylim=(0, None))
    if labelled:
        change, low, high = 100 * np.array([(each.change, each.low, each.high) for each in intervals]).T
        panels[1].errorbar(sizes, change, [change - low, high - change], fmt="o", markersize=4, label="99% interval")
        panels[1].plot(sizes, -100 * expected_drops(points), label="expected")
        panels[1].set(ylabel="mAP change %")
    for panel in panels:
        panel.axvline(sizes[tradeoff.chosen], color="grey", linewidth=0.8, label="chosen")
    panels[-1].set(xlabel="packed weights, kB")
    panels[-1].legend(loc="lower right" if labelled else "upper right")
    return figure
