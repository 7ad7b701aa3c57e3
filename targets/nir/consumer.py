"""Runs a NIR file through NIRTorch, which wires the graph and brings the convolutions."""

from collections.abc import Callable
from pathlib import Path

import nir
import nirtorch
import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import InputError, TargetError, blaming
from hcompile.targets.integer_io import Host
from hcompile.targets.nir.network import TIME_STEP


class Elementwise(torch.nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor], constant: np.ndarray) -> None:
        super().__init__()
        self.function, self.constant = function, torch.from_numpy(constant)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, self.constant).to(x.dtype)


# NIRTorch leaves these nodes to its user. In one step from rest, a LIF neuron's voltage is x * r * TIME_STEP / tau.
NODES = {
    nir.LIF: lambda node: Elementwise(torch.gt, node.v_threshold * node.tau / (node.r * TIME_STEP)),
    nir.Threshold: lambda node: Elementwise(torch.gt, node.threshold),
    nir.Scale: lambda node: Elementwise(torch.mul, node.scale),  # in the folders of release 0.1.0
}


class Consumer:
    def __init__(self, path: Path, source: ir.Graph) -> None:
        self.host = Host(path.parent, source)
        shapes, count = list(self.host.shapes.values()), len(source.outputs)
        self.location_ends = np.cumsum([rows * columns for rows, columns, _ in shapes[::count]])[:-1]
        self.channel_ends = np.cumsum([channels for *_, channels in shapes[:count]])[:-1]
        with blaming(InputError, f"NIRTorch cannot load {path}"):
            graph = nir.read(path)
            (self.input_shape,) = (shape.tolist() for shape in graph.input_type.values())
            with torch.random.fork_rng(devices=[]):  # its layers draw initial weights
                self.module = nirtorch.nir_to_torch(graph, NODES, dtype=torch.float64)

    def __call__(self, features: np.ndarray) -> Outputs:
        integers, exponents = self.host.input_format.quantize(features)
        planes = integers.transpose(0, 3, 1, 2).astype(np.float64)
        if self.host.input_format.max_exponent:
            planes = np.concatenate([planes, np.zeros_like(planes[:, :1]) + exponents[:, None, None, None]], axis=1)
        with blaming(TargetError, "NIRTorch failed"), torch.no_grad():
            rows = [self.module(torch.from_numpy(image).reshape(1, *self.input_shape))[0] for image in planes]
        outputs = torch.cat(rows).flatten(2).transpose(1, 2).numpy()
        bands = np.split(outputs, self.location_ends, axis=1)
        parts = [part for band in bands for part in np.split(band, self.channel_ends, axis=2)]
        return self.host.dequantize(dict(zip(self.host.shapes, parts, strict=True)))

    def close(self) -> None:
        self.module = None
