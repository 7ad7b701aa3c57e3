"""Turns features into the messages of each time step, and the network's messages into outputs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .host import InputFormat, dequantize

FORMAT_VERSION = 1
NETWORK = Path(__file__).with_name("network.npz")
OUTPUT_PORTS = ("class_logits", "box_logs", "centerness_logits")


def strip_layout(rows: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a grid: the step of its image that carries it, and its slot in that step's strip."""
    strip = ((np.arange(rows) + 1) * steps - 1) // rows
    return strip, np.arange(rows) - np.searchsorted(strip, strip)


class Streams:
    """An image takes `steps` time steps. Its outputs begin `latency` steps after its inputs do."""

    def __init__(self, path: Path = NETWORK) -> None:
        with np.load(path) as file:
            self.arrays: dict[str, np.ndarray] = dict(file)
        self.layout: dict[str, Any] = json.loads(self.arrays["layout"].item())
        if self.layout["format_version"] != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {self.layout['format_version']}, not {FORMAT_VERSION}")
        self.steps: int = self.layout["steps"]
        self.latency: int = self.layout["latency"]
        scale, low, high, floor, ceiling = (self.arrays[name] for name in self.layout["input"][:-1])
        self.input_format = InputFormat(scale, low, high, floor, ceiling, self.layout["input"][-1])
        self.feature_shape = (len(scale), *self.layout["grid"])

    def check(self, features: np.ndarray) -> None:
        """Raise ValueError for features [N, C, H, W] that the head is not meant for."""
        if features.shape[1:] != self.feature_shape:
            raise ValueError(
                f"features must be [N, C, H, W] = {['N', *self.feature_shape]}, not {list(features.shape)}"
            )
        for index, image in enumerate(features):
            if objection := self.input_format.objection(image):
                raise ValueError(f"the features of image {index} {objection}")

    def encode(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Features [N, C, H, W] to one int32 array [N * steps, port size] for each input port."""
        integers, exponents = self.input_format.quantize(features)
        strip, slot = strip_layout(integers.shape[1], self.steps)
        strips = np.zeros((len(integers), self.steps, slot.max() + 1, *integers.shape[2:]), np.int32)
        strips[:, strip, slot] = integers
        messages = {"features": strips.reshape(len(integers) * self.steps, -1)}
        if self.input_format.max_exponent:
            messages["exponent"] = exponents.repeat(self.steps)[:, None]
        return messages

    def decode(self, messages: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each output port's messages [N * steps, port size], from step `latency` on, to the three float outputs."""
        scales = [[self.arrays[name] for name in names] for names in self.layout["output_scales"]]
        integers: list[list[np.ndarray]] = [[] for _ in OUTPUT_PORTS]
        for port, port_scales, bands in zip(OUTPUT_PORTS, scales, integers, strict=True):
            rest = messages[port]
            for grid, scale in zip(self.layout["band_grids"], port_scales, strict=True):
                band, rest = self.unstrip(rest, grid, len(scale))
                bands.append(band)
        return dequantize(integers, scales)

    def unstrip(self, messages: np.ndarray, grid: Sequence[int], channels: int) -> tuple[np.ndarray, np.ndarray]:
        """The value [N, H, W, C] that the messages begin with, and the rest of them."""
        strip, slot = strip_layout(grid[0], self.steps)
        size = (slot.max() + 1) * grid[1] * channels
        return messages[:, :size].reshape(-1, self.steps, slot.max() + 1, grid[1], channels)[:, strip, slot], messages[
            :, size:
        ]

    def probe(self, messages: Mapping[str, np.ndarray]) -> dict[int, np.ndarray]:
        """The graph's values that neurons hold for the first image, from every population's messages since step 0."""
        values = {}
        for each in self.layout["probes"]:
            held = messages[each["population"]][each["latency"] :][: self.steps, each["start"] :]
            values[each["value"]] = self.unstrip(held, each["grid"], each["channels"])[0] - each["added"]
        return values

    def matrix(self, stored: Mapping[str, Any]) -> Any:
        from scipy import sparse

        rows, columns, values = self.arrays[stored["entries"]]
        return sparse.csr_matrix((values, (rows, columns)), stored["shape"])
