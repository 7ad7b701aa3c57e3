"""How much of an error in each channel of each value reaches the outputs."""

from collections.abc import Callable

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.quantize.calibration import Calibration, arrays_of


def output_spreads(graph: FloatGraph, calibration: Calibration) -> dict[str, np.ndarray]:
    """What an error in each channel is measured against. Pixels and scores may share an output, so it is by channel."""
    spreads = {}
    for name, output in graph.outputs.items():
        samples = torch.cat([calibration.samples[x] for x in output.values]).double()
        own = samples.std(dim=0, correction=0).numpy()
        spreads[name] = np.maximum(own, np.median(own) or own.max() or float(samples.abs().max()) or 1)
    return spreads


def sensitivities(graph: FloatGraph, calibration: Calibration) -> list[np.ndarray]:
    """Noise of variance v in a channel adds v times its entry to the outputs' mean squared error, counted in spreads.

    One backward pass an image, of the outputs with random signs, gives this for all values.
    """
    totals, spreads = [np.zeros(shape.channels) for shape in graph.shapes], output_spreads(graph, calibration)
    arrays, random = arrays_of(calibration.images), torch.Generator().manual_seed(0)

    def watch(value: ir.Value) -> Callable[..., torch.Tensor]:
        def record(gradient: torch.Tensor) -> None:
            totals[value] += gradient.square().sum((0, 1, 2)).numpy() / len(arrays[0])

        def change(y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
            (y if y.requires_grad else (y := y.clone().requires_grad_())).register_hook(record)
            return y

        return change

    for image in zip(*arrays, strict=True):
        with torch.enable_grad():
            watched = {value: watch(value) for value in range(len(graph.ops))}
            values, probe = graph.evaluate([torch.tensor(x)[None] for x in image], watched, True), torch.zeros(())
            for name, output in graph.outputs.items():
                y = torch.cat([values[x].flatten(0, 2) for x in output.values]) / torch.tensor(spreads[name]).float()
                signs = (torch.rand(y.shape, generator=random) - 0.5).sign()
                probe = probe + (y * signs).sum() / (y.numel() * len(spreads)) ** 0.5
            probe.backward()
    return [np.nan_to_num(each, posinf=0) for each in totals]
