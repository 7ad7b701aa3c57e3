"""Turns features into the messages of each time step, and the network's messages into outputs."""

from collections.abc import Mapping

import numpy as np

from .host import dequantize
from .network import Grid, Network, load


class Streams:
    """An image takes `steps` time steps. Its last outputs leave `latency` steps after its last inputs came."""

    def __init__(self, network: Network | None = None) -> None:
        self.network = network or load()
        self.steps, self.latency = self.network.strips.steps, self.network.latency
        self.output_names = list(dict.fromkeys(each.layer.name for each in self.network.readouts))
        self.feature_shape = (len(self.network.input_format.scale), *self.network.grid)

    def check(self, features: np.ndarray) -> None:
        """Raise ValueError for features [N, C, H, W] that the head is not meant for."""
        if features.shape[1:] != self.feature_shape or not len(features) or features.dtype.kind not in "fiu":
            wanted = ", ".join(map(str, self.feature_shape))
            raise ValueError(f"features must be numbers [N > 0, {wanted}], not {features.dtype} {list(features.shape)}")
        for index, image in enumerate(features):
            if violation := self.network.input_format.range_violation(image.astype(np.float32)):
                raise ValueError(f"the features of image {index} {violation}")

    def encode(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Features [N, C, H, W] to one integer array [N * steps, port size] for each input port."""
        integers, exponents = self.network.input_format.quantize(features)
        strips, grid = self.network.strips, self.network.grid
        strip, cell = strips.places(grid)
        cells = np.zeros((len(features), self.steps, strips.cells(grid), features.shape[1]), np.int32)
        cells[:, strip, cell] = integers
        messages = {}
        for port, numbers in zip(self.network.inputs, (cells, exponents.repeat(self.steps)), strict=False):
            numbers = numbers.reshape(len(features) * self.steps, -1)
            if port.code is not None:
                numbers = port.code.take(numbers - port.low, axis=1).transpose(1, 0, 2).reshape(len(numbers), -1)
            messages[port.layer.name] = numbers
        return messages

    def decode(self, messages: Mapping[str, np.ndarray]) -> tuple[np.ndarray, ...]:
        """Each output port's messages [N * steps + latency, port size] to the float outputs."""
        outputs = []
        for port in self.output_names:
            readouts = [each for each in self.network.readouts if each.layer.name == port]
            bands = np.split(messages[port], np.cumsum([each.layer.size for each in readouts])[:-1], axis=1)
            count = len(messages[port]) - self.latency
            integers = [
                self.unstrip(band[each.layer.latency :][:count], each.grid)
                for band, each in zip(bands, readouts, strict=True)
            ]
            outputs.append(dequantize(integers, [each.scale for each in readouts]))
        return tuple(outputs)

    def unstrip(self, strips: np.ndarray, grid: Grid) -> np.ndarray:
        """[N * steps, cells * channels] to [N, H, W, channels]."""
        strip, cell = self.network.strips.places(grid)
        return strips.reshape(len(strips) // self.steps, self.steps, self.network.strips.cells(grid), -1)[
            :, strip, cell
        ]
