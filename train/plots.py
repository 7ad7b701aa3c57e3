"""The pictures that training and pruning leave beside a checkpoint."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from hcompile.train.descent import History

SOFTWARE = "hcompile"
PARTS = ("classes", "boxes", "centerness")
POINTS = 200


def plot_history(phases: Mapping[str, History]) -> bytes:
    """The losses; and below them the validation mAP, if there is any."""
    is_validated = any(each.maps for each in phases.values())
    figure = Figure((7, 4 + 2 * is_validated), layout="constrained")
    panels = figure.subplots(1 + is_validated, sharex=True, squeeze=False)[:, 0]
    losses = np.concatenate([np.array(each.losses) for each in phases.values()])
    groups = np.array_split(np.arange(len(losses)), min(POINTS, len(losses)))
    means = [losses[group].mean(axis=0) for group in groups]
    panels[0].plot([group.mean() for group in groups], means, label=PARTS[: losses.shape[1]])
    start = 0
    for name, each in phases.items():
        if len(phases) > 1:
            panels[0].axvline(start, color="grey", linewidth=0.5)
            panels[0].text(start, 0.02, f" {name}", transform=panels[0].get_xaxis_transform())
        if each.maps:
            panels[1].plot([start + step for step in each.maps], 100 * np.array([*each.maps.values()]), ".-", color="k")
            panels[1].plot(start + each.best, 100 * each.maps[each.best], "o", color="C3", label=f"kept from {name}")
        start += len(each.losses)
    for panel, label in zip(panels, ("loss", "validation mAP %"), strict=False):
        panel.set(ylabel=label, ylim=(0, None))
        panel.legend()
    panels[-1].set(xlabel="step")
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
