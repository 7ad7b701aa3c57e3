"""Quantizes a network that has attention. Each matrix reads bytes with a scale for each token: docs/transformers.md."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, TrainedDense
from hcompile.compiler.ir.interpreter import Images
from hcompile.compiler.ir.storage import packed_bits
from hcompile.errors import refuse_unused
from hcompile.quantize.calibration import finite_image, refuse_empty
from hcompile.quantize.result import QuantizedNetwork
from hcompile.quantize.transformer.lowering import WIDE, TransformerLowering
from hcompile.quantize.transformer.rounding import Rounder
from hcompile.quantize.transformer.statistics import Image, measure_extents, measure_moments
from hcompile.quantize.transformer.structure import has_attention, split_matrices
from hcompile.settings import Settings
from hcompile.terminal import progress_bar

__all__ = ["has_attention", "quantize_transformer"]

MOMENT_TOKENS, EXTENT_TOKENS, MOST_IMAGES = 10_000, 16_000, 64  # more changes little, and takes longer


def quantize_transformer(
    graph: FloatGraph, images: Images, settings: Settings, progress: bool = False
) -> QuantizedNetwork:
    """`graph` is folded."""
    _refuse_unsupported(settings)
    refuse_empty(images)
    graph = split_matrices(graph)
    tokens = max(math.prod(graph.shapes[x].grid) for x, op in enumerate(graph.ops) if isinstance(op, ir.MatMul))
    for_moments, for_extents = (_spread_over(len(images), budget / tokens) for budget in (MOMENT_TOKENS, EXTENT_TOKENS))
    with progress_bar("calibrate", len(for_moments), progress) as bar:
        rounder = Rounder(graph, measure_moments(graph, _read(images, for_moments, bar)), settings)
    with progress_bar("round", sum(isinstance(op, ir.Dense) for op in graph.ops), progress, "layer") as bar:
        fake = rounder.fake_quantized(bar.update)
    del rounder
    with progress_bar("measure ranges", len(for_extents), progress) as bar:
        lowering = TransformerLowering(fake, measure_extents(fake, _read(images, for_extents, bar)))
    for value in range(len(fake.ops)):
        lowering.add(value)
    return QuantizedNetwork(lowering.finish(), lambda: fake, _describe(fake, lowering), {})


def _refuse_unsupported(settings: Settings) -> None:
    reasons = {
        "activation_bits": (settings.activation_bits in (None, 8), "its matrices read 8 bits"),
        "accumulator_bits": (settings.accumulator_bits in (None, 31), "its sums take 31 bits"),
        "rounding": (settings.rounding in ("gptq", "nearest"), "its weights are rounded by gptq or to the nearest"),
    }
    for name, (is_supported, reason) in reasons.items():
        if not is_supported:
            refuse_unused(name, f"this network has attention, and {reason}")


def _spread_over(count: int, wanted: float) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(math.ceil(wanted), MOST_IMAGES, count)).round()).astype(int).tolist()


def _read(images: Images, indices: list[int], bar: Any) -> Iterator[Image]:
    for index in indices:
        yield finite_image(images, index)
        bar.update()


def _describe(fake: FloatGraph, lowering: TransformerLowering) -> list[tuple[str, str]]:
    rows = [(op.name, f"{lowering.plan.inputs[value].bits} bits") for value, op in fake.inputs.items()]
    for value, (op, label) in enumerate(zip(fake.ops, fake.labels, strict=True)):
        if isinstance(op, ir.Dense):
            wide = WIDE.bit_length() + 1
            weights, inputs = (packed_bits(op.integers), 8) if isinstance(op, TrainedDense) else (wide, wide)
            shape = " x ".join(map(str, op.weight.shape))
            rows.append((label, f"{shape} weights, {weights} bits, on {inputs} bits with a scale for each token"))
        elif value in lowering.attentions:
            rows.append((label, "queries, keys, values and weights in 8 bits"))
    return rows
