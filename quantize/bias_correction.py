"""Cancels the error of constant channels. Each is rounded the same way everywhere, and batch norm magnifies that."""

from dataclasses import dataclass

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.passes.tiling import Tiling
from hcompile.quantize.calibration import Calibration, arrays_of, probe_images
from hcompile.quantize.lowering import Lowering
from hcompile.quantize.matrices import Matrices

CONSTANT_SPREAD = 2.0**-10  # of a channel's mean: about one step of a hidden value


@dataclass(frozen=True)
class BiasCorrection:
    tiling: Tiling
    calibration: Calibration
    matrices: Matrices

    def is_needed(self, lowering: Lowering, value: ir.Value) -> bool:
        op = lowering.source.ops[value]
        if not isinstance(op, ir.Dense | ir.Conv | ir.Sum) or value in lowering.shared_scale:
            return False
        moments = (torch.std_mean(self.calibration.samples[source], dim=0, correction=0) for source in op.inputs)
        return any((spread < CONSTANT_SPREAD * mean.abs()).any() for spread, mean in moments)

    @torch.no_grad()
    def measure(self, lowering: Lowering, value: ir.Value) -> np.ndarray:
        """What each channel lacks on average. The float graph takes the rounded weights, whose biases are tuned."""
        probe, matrices = probe_images(self.tiling.graph, self.calibration), self.matrices
        weights = matrices.all_in_float_graph(owner for owner in matrices.bits if owner <= value)
        wanted = self.tiling.graph.evaluate(list(map(torch.tensor, arrays_of(probe))), weights)[value]
        so_far = lowering.graph.finish({"value": [lowering.output(value)]})
        (found,) = interpreter.run(self.tiling.of_integers(so_far), *arrays_of(probe))
        return (wanted.flatten(1, 2).numpy() - found).mean(axis=(0, 1), dtype=float)
