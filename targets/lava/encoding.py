"""The bit encoding of binary spikes: signed digits, found from the highest down, so that small numbers send few."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np


class Digit(NamedTuple):
    """Each wire adds sign * place when sign * (what the higher digits left over) reaches its limit."""

    place: int
    signs: np.ndarray
    limits: np.ndarray
    low: int  # of what is left over
    high: int

    def fired(self, left: np.ndarray | int) -> np.ndarray:
        """[..., wires]"""
        return np.multiply.outer(left, self.signs) >= self.limits

    def worth(self, left: np.ndarray | int) -> np.ndarray:
        return self.fired(left) @ self.signs * self.place


class Code(NamedTuple):
    """A digit counts up to its next value from `rounding` of the way there."""

    radix: int
    rounding: Fraction

    def digits(self, low: int, high: int) -> list[Digit]:
        """Only the wires that some number within low..high needs."""
        place, digits = 1, []
        while math.ceil((self.radix - 1 + self.rounding) * place) <= max(-low, high):
            place *= self.radix
        while place:
            limits = [math.ceil((count + self.rounding) * place) for count in range(self.radix - 1)]
            wires = [(sign, each) for sign, end in ((1, high), (-1, -low)) for each in limits if each <= end]
            if wires:
                signs, reached = np.array(wires).T
                digits.append(Digit(place, signs, reached, low, high))
                turns = [sign * (limit - step) for sign, limit in wires for step in (0, 1)]
                ends = np.clip([low, high, *turns], low, high)
                left = ends - digits[-1].worth(ends)
                low, high = int(left.min()), int(left.max())
            place //= self.radix
        return digits


def encode(digits: list[Digit], numbers: np.ndarray | int) -> list[np.ndarray]:
    """Which wires of each digit fire."""
    spikes = []
    for digit in digits:
        spikes.append(digit.fired(numbers))
        numbers = numbers - digit.worth(numbers)
    return spikes


NON_ADJACENT = Code(2, Fraction(2, 3))  # no other signed binary form of a number has fewer nonzero digits
RADIX_4 = Code(4, Fraction(2, 3))
