"""How much of an error in each channel of each value reaches the outputs."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, Softmax, random_signs
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.quantize.calibration import Calibration, arrays_of
from hcompile.quantize.network.layers import Layers, is_curve

FEWEST_ROWS = 64  # that show a channel's own spread
SCORE_SPREAD = 0.05  # at least: scores hardly vary where nothing is found


def output_spreads(graph: FloatGraph, outputs: Iterable[np.ndarray]) -> list[np.ndarray]:
    """What an error in each channel is measured against. Pixels and scores may share an output, so it is by channel."""
    spreads, body = [], Layers(graph).body
    has_scores = any((is_curve(op) or isinstance(op, Softmax)) and x not in body for x, op in enumerate(graph.ops))
    for y, output in zip(outputs, graph.outputs.values(), strict=True):
        rows = y.reshape(-1, graph.shapes[output.values[0]].channels).astype(float)
        own = rows.std(axis=0) if len(rows) >= FEWEST_ROWS else np.full(rows.shape[1], rows.std())
        is_score = has_scores & (rows.min(axis=0) >= 0) & (rows.max(axis=0) <= 1)
        spreads.append(np.maximum(own, np.where(is_score, SCORE_SPREAD, np.median(own) or np.abs(rows).max() or 1)))
    return spreads


def error_shares(graph: FloatGraph, exact: Outputs, found: Outputs) -> list[float]:
    """Each output's root mean square error, in spreads."""
    errors = ((a - b) / spread for a, b, spread in zip(found, exact, output_spreads(graph, exact), strict=True))
    return [float(np.sqrt(np.mean(each**2))) for each in errors]


def sensitivities(graph: FloatGraph, calibration: Calibration) -> list[np.ndarray]:
    """Rounding errors of variance v in a channel add v times its entry to the outputs' mean squared error, in spreads.

    One backward pass an image, of the outputs with random signs, gives this for all values. Where an image is smooth,
    neighbours are rounded alike and their errors add up, so each value's entries are scaled to fit a real rounding.
    """
    samples = (torch.cat([calibration.samples[x] for x in each.values]).numpy() for each in graph.outputs.values())
    totals, spreads = [np.zeros(shape.channels) for shape in graph.shapes], output_spreads(graph, samples)
    arrays, random = arrays_of(calibration.images), torch.Generator().manual_seed(0)

    steps = [(most - least).clip(1e-20) / 255 for least, most in zip(calibration.least, calibration.most, strict=True)]
    real = np.zeros(len(graph.ops))

    def record(value: ir.Value, y: torch.Tensor, gradient: torch.Tensor) -> None:
        step = torch.tensor(steps[value]).float()
        errors = (y / step).round_().mul_(step).sub_(y)
        totals[value] += gradient.square().sum((0, 1, 2)).numpy()
        real[value] += float(errors.mul_(gradient).sum((0, 1, 2)).square().sum())

    def watch(value: ir.Value, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        y = y if y.requires_grad else y.clone().requires_grad_()
        y.register_hook(partial(record, value, y.detach()))
        return y

    for image in zip(*arrays, strict=True):
        with torch.enable_grad():
            watched = {value: partial(watch, value) for value in range(len(graph.ops))}
            values, probe = graph.evaluate([torch.tensor(x)[None] for x in image], watched, True), torch.zeros(())
            for output, spread in zip(graph.outputs.values(), spreads, strict=True):
                y = torch.cat([values[x].flatten(0, 2) for x in output.values]) / torch.tensor(spread).float()
                signs = random_signs(y, random)
                probe = probe + (y * signs).sum() / (y.numel() * len(spreads)) ** 0.5
            probe.backward()
    factors = (max(own / (each @ step**2 / 12 or 1), 1) for own, each, step in zip(real, totals, steps, strict=True))
    return [
        np.nan_to_num(each * factor / len(arrays[0]), posinf=0) for each, factor in zip(totals, factors, strict=True)
    ]
