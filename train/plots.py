"""The pictures that training and pruning leave beside a checkpoint."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

SOFTWARE = "hcompile"
PARTS = ("classes", "boxes", "centerness")
POINTS = 200


def plot_losses(phases: Mapping[str, Sequence[Sequence[float]]]) -> bytes:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    losses = np.concatenate([np.array(each) for each in phases.values()])
    groups = np.array_split(np.arange(len(losses)), min(POINTS, len(losses)))
    axes.plot([group.mean() for group in groups], [losses[group].mean(axis=0) for group in groups], label=PARTS)
    start = 0
    for name, each in phases.items() if len(phases) > 1 else ():
        axes.axvline(start, color="grey", linewidth=0.5)
        axes.text(start, 0.02, f" {name}", transform=axes.get_xaxis_transform())
        start += len(each)
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.legend()
    return _png(figure)


def plot_sparsity(curves: Mapping[str, Sequence[tuple[int, float]]], keep: float, chosen: int | None = None) -> bytes:
    """Each curve holds nonzero parameters and mAP. A dashed line marks `keep` of the mAP at its dense end."""
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        nonzero, maps = np.array(sorted(points)).T
        (line,) = axes.plot(nonzero, 100 * maps, marker="o", markersize=4, label=name)
        axes.axhline(100 * maps[-1] * keep, color=line.get_color(), linestyle="--", linewidth=0.7)
    if chosen:
        axes.axvline(chosen, color="grey", linewidth=0.7, label="chosen")
    axes.set(xlabel="nonzero parameters", ylabel="mAP %", xlim=(0, None), ylim=(0, None))
    axes.legend(loc="lower right")
    return _png(figure)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": SOFTWARE})
    return buffer.getvalue()
