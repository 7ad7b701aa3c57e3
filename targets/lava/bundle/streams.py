"""Turns features into the messages of each time step, and the network's messages into outputs."""

from collections.abc import Mapping

import numpy as np

from .host import dequantize
from .network import Grid, Network, load

START = "start"  # the out-port that passes on the sum of the in-ports' flags


class Streams:
    """An image takes `steps` time steps. Its last outputs leave `latency` steps after its last inputs came."""

    def __init__(self, network: Network | None = None) -> None:
        self.network = network or load()
        self.steps, self.latency = self.network.strips.steps, self.network.latency
        self.output_names = list(dict.fromkeys(each.output for each in self.network.readouts))
        specs = self.network.specs or (None,) * (1 + len(self.output_names))
        self.input_spec, self.output_specs = specs[0], specs[1:]
        maps = (len(self.network.input_format.scale), *self.network.grid)
        self.feature_shape = self.input_spec.shape[1:] if self.input_spec else maps

    def check(self, features: np.ndarray) -> None:
        """Raise ValueError for features that the head is not meant for."""
        if features.shape[1:] != self.feature_shape or not len(features) or features.dtype.kind not in "fiu":
            wanted = ", ".join(map(str, self.feature_shape))
            raise ValueError(f"features must be numbers [N > 0, {wanted}], not {features.dtype} {list(features.shape)}")
        if self.input_spec and self.input_spec.dtype == "uint8":
            if features.dtype != np.uint8:
                raise ValueError(f"pixels must be uint8, not {features.dtype}")
            return
        for index, image in enumerate(self._as_maps(features)):
            if violation := self.network.input_format.objection(image.astype(np.float32)):
                raise ValueError(f"the features of image {index} {violation}")

    def _as_maps(self, features: np.ndarray) -> np.ndarray:
        return self.input_spec.to_maps(features, self.network.grid) if self.input_spec else features

    def encode(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Features [N, *feature_shape] to one integer array [N * steps, port size] for each input port."""
        integers, exponents = self.network.input_format.quantize(self._as_maps(features))
        strips, grid = self.network.strips, self.network.grid
        strip, cell = strips.places(grid)
        cells = np.zeros((len(features), self.steps, strips.cells(grid), integers.shape[3]), np.int32)
        cells[:, strip, cell] = integers
        flags, messages = np.arange(len(features) * self.steps) % self.steps == 0, {}
        for port, numbers in zip(self.network.inputs, (cells, exponents.repeat(self.steps)), strict=False):
            numbers = numbers.reshape(len(flags), -1)
            if port.code is not None:
                numbers = port.code.take(numbers - port.low, axis=1).transpose(1, 0, 2).reshape(len(numbers), -1)
            messages[port.layer.name] = np.column_stack([numbers, flags])
        return messages

    def decode(self, messages: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ...]:
        """Each out-port's messages [time steps, port size] to the float outputs of the images among them."""
        rows, outputs = self._image_rows(np.ravel(messages[START])), []
        for name in self.output_names:
            readouts = [each for each in self.network.readouts if each.output == name]
            # A chip's adapters give 24 bits without the sign's extension. No output is wider.
            strips = (np.asarray(messages[each.layer.name])[rows].astype(np.int32) << 8 >> 8 for each in readouts)
            integers = [self.unstrip(x, each.grid) for x, each in zip(strips, readouts, strict=True)]
            outputs.append(dequantize(integers, [each.scale for each in readouts]))
        return tuple(spec.from_rows(y) if spec else y for spec, y in zip(self.output_specs, outputs, strict=True))

    def _image_rows(self, flags: np.ndarray) -> np.ndarray:
        starts = np.flatnonzero(flags)
        if not starts.size:
            raise ValueError(f"no image is in these messages: its outputs begin {self.latency} steps after its flag")
        if (flags[starts] != len(self.network.inputs)).any():
            raise ValueError("the in-ports are out of step: each must get an image's flag, a 1, at the same time step")
        if (np.diff(starts) < self.steps).any():
            raise ValueError(f"an image began before the last had ended; each takes {self.steps} time steps")
        if (missing := starts[-1] + self.steps - len(flags)) > 0:
            raise ValueError(
                f"the last image is cut short: run {missing} more time steps, or keep the first {starts[-1]} messages"
            )
        return np.add.outer(starts, np.arange(self.steps)).ravel()

    def unstrip(self, strips: np.ndarray, grid: Grid) -> np.ndarray:
        """[N * steps, cells * channels] to [N, H, W, channels]."""
        strip, cell = self.network.strips.places(grid)
        return strips.reshape(len(strips) // self.steps, self.steps, self.network.strips.cells(grid), -1)[
            :, strip, cell
        ]
