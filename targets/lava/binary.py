"""Maps a threshold graph onto gates that send one-bit spikes. Only a wide Product keeps graded links around it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range
from hcompile.targets.lava import encoding
from hcompile.targets.lava.bundle.network import Drive, Strips, Synapses
from hcompile.targets.lava.lanes import Lanes
from hcompile.targets.lava.mapping import Form, Mapper, ReadCost, gate_bias
from hcompile.targets.lava.netlist import identity, is_binary, mixed, plus, scaled, spread, total
from hcompile.targets.lava.widths import NEURON_LIMIT

WIDEST_PRODUCT = 20  # bits in its two factors together; it takes a gate for each pair of their wires


class BinaryMapper(Mapper):
    """The host encodes the input in `input_code`, and gates encode every other value in `code`."""

    direct_gates = 16

    def __init__(
        self,
        graph: ir.Graph,
        strips: Strips,
        input_code: encoding.Code = encoding.NON_ADJACENT,
        code: encoding.Code = encoding.RADIX_4,
        widest_product: int = WIDEST_PRODUCT,
    ) -> None:
        super().__init__(graph, strips)
        self.input_code, self.code, self.widest_product = input_code, code, widest_product
        self.feeds_matrix = self.feeding(_is_matrix)
        self.feeds_output = self.feeding(lambda reader: reader is None)
        self.feeds_wide_product = self.feeding(self.is_wide_product)

    def is_wide_product(self, op: ir.Op | None) -> bool:
        return isinstance(op, ir.Product) and sum(self.ranges[x].bits for x in op.inputs) > self.widest_product

    def feeding(self, is_goal: Callable[[ir.Op | None], bool]) -> set[ir.Value]:
        """The values that reach such a reader, with no matrix or wide product on the way."""
        found = {value for value, readers in enumerate(self.readers) if any(map(is_goal, readers))}
        for value, op in reversed(list(enumerate(self.graph.ops))):
            if value in found and not _is_matrix(op) and not self.is_wide_product(op):
                found.update(op.inputs)
        return found

    def wants_encoding(self, value: ir.Value, drive: Drive) -> bool:
        """Encoding takes a copy of the drive for each wire. It is wasted on what a product neuron takes or gives."""
        if any(map(_is_matrix, self.readers[value])):
            return True
        if is_binary(drive):
            return value in self.feeds_matrix or value not in self.feeds_wide_product
        return value in self.feeds_matrix and value not in self.feeds_output

    def is_shared(self, value: ir.Value) -> bool:
        """Readers of different channels share no synapse."""
        readers = self.readers[value]
        taken = [channel for each in readers if isinstance(each, ir.Select) for channel in each.channels]
        divided = all(isinstance(each, ir.Select) for each in readers) and len(set(taken)) == len(taken)
        return len(readers) > 1 and not (divided and is_binary(self.forms[value].drive))

    def is_stored(self, value: ir.Value) -> bool:
        drive = self.forms[value].drive
        return super().is_stored(value) and (_is_encoded(drive) or not self.wants_encoding(value, drive))

    def port(self, name: str, result: Range) -> Drive:
        low, high = result.bounds
        digits = self.input_code.digits(min(low, -1), max(high, 1))
        code = np.concatenate(encoding.encode(digits, np.arange(low, high + 1)), axis=1).T
        shape = (len(code), *self.shape(result)[1:])
        wires = self.netlist.port(name, shape, 1, np.ascontiguousarray(code, np.int8), low)
        return mixed(wires, "wires", np.concatenate([each.signs * each.place for each in digits])[None])

    def store(self, value: ir.Value, form: Form, least: int, most: int) -> Drive:
        if not self.wants_encoding(value, form.drive):
            return super().store(value, form, least, most)
        drive, proven = form.drive, self.ranges[value]
        low, high = proven.bounds
        if low == high:
            return self.encoded(Drive((), drive.cells, np.full_like(drive.bias, low)), 0, low, high, low, high)
        if not is_binary(drive) and form.cost == ReadCost.HIGH:
            drive = self.summed(form, least, most)
        return self.encoded(drive, form.shift, least, most, low, high)

    def encoded(self, drive: Drive, shift: int, least: int, most: int, low: int, high: int) -> Drive:
        """clip(drive >> shift, low, high) by successive approximation: a layer of gates for each digit.

        Past either end of the range, one more gate fires, and forces the digits into those of that end.
        """
        digits, unit = self.code.digits(low, high), 2**shift
        overflows, whole = [], np.array([least * unit, (most + 1) * unit - 1])

        def gates(x: Drive, signs: np.ndarray, bias: np.ndarray, ends: np.ndarray, *forcing: Drive) -> Drive:
            drive = total([plus(mixed(x, "wires", signs), bias), *forcing])
            return self.netlist.neurons("gate", 1, drive, span=(int(ends.min()), int(ends.max())))

        for sign, end, furthest in ((1, high, most), (-1, low, least)):
            if sign * furthest > sign * end:
                bias = gate_bias(np.array([[sign]]), np.array([[(end + (sign > 0)) * unit]]))
                span = np.array([min(end, furthest) * unit, (max(end, furthest) + 1) * unit - 1])
                overflows.append((gates(drive, np.array([[sign]]), bias, sign * whole + bias), end, span))
        found = Drive((), drive.cells, np.zeros_like(drive.bias))
        for number, digit in enumerate(digits):
            signs = digit.signs[:, None]
            thresholds = np.where(signs > 0, digit.limits[:, None], 1 - digit.limits[:, None]) * unit
            bias, forcing = gate_bias(signs, thresholds), []
            # The highest digit has no wire beyond the range, so it clips by itself if that range holds 0.
            is_forced = bool(number) or not low <= 0 <= high
            ends = [signs * (np.array([digit.low * unit, (digit.high + 1) * unit - 1]) if is_forced else whole) + bias]
            for overflow, end, span in overflows if is_forced else ():
                left = end
                for higher in digits[:number]:
                    left -= int(higher.worth(left))
                currents = signs * (span - (end - left) * unit) + bias
                weights = _forcing(currents, digit.fired(left))[:, None]
                forcing.append(mixed(overflow, "wires", weights))
                ends.append(currents + weights)
            fired = gates(total([drive, scaled(found, -unit)]), signs, bias, np.array(ends), *forcing)
            found = total([found, mixed(fired, "wires", signs.T * digit.place)])
        return found

    def product(self, op: ir.Product, value: ir.Value) -> Form:
        """One AND gate for each pair of wires."""
        factors = [self.stored(x) for x in op.inputs]
        if self.is_wide_product(op) or not all(map(_is_encoded, factors)):
            return super().product(op, value)
        shape = self.shape(self.ranges[value])
        (first, first_worth), (second, second_worth) = (_wires(spread(each, shape)) for each in factors)
        worth = np.outer(first_worth, second_worth)
        if op.inputs[0] == op.inputs[1]:
            worth = np.triu(worth) + np.triu(worth, 1)
        pairs = np.nonzero(worth)
        if not worth.size:
            return Form(Drive((), shape[1], np.zeros((1, shape[2]), np.int64)), ReadCost.STORED)
        both = [mixed(x, "wires", identity(x.shape[0])[at]) for x, at in zip((first, second), pairs, strict=True)]
        return Form(
            mixed(self.netlist.neurons("gate", 1, plus(total(both), -1)), "wires", worth[pairs][None]), ReadCost.LOW
        )

    def resample(self, value: ir.Value, lanes: Lanes) -> Drive:
        """A lane passes AND gates with a clock for each weight that it takes, so that idle strips are silent."""
        x, steady = self.stored(value), lanes.is_steady(even_when_idle=True)
        terms = [lanes.only(steady).steady(x)]
        if x.synapses and not steady.all():
            wires, worth = _wires(x)
            copies, pattern, gather = lanes.only(~steady).by_weight().gated(wires)
            clock = spread(self.netlist.clock("gate", pattern), copies.shape)
            gates = self.netlist.neurons("gate", 1, plus(total([copies, clock]), -1))
            terms.append(mixed(mixed(gates, "wires", worth[None]), "cells", gather))
        return total(terms)


def _is_matrix(op: ir.Op | None) -> bool:
    return isinstance(op, ir.Resample | ir.Gather) or (isinstance(op, ir.Dense) and len(op.bias) > 1)


def _is_encoded(stored: Drive) -> bool:
    return is_binary(stored) and not stored.bias.any()


def _wires(encoded: Drive) -> tuple[Drive, np.ndarray]:
    """An encoded value as wires of 0 or 1, and what each is worth. Sources that never meet in a neuron share wires."""
    worth: list[int] = []
    rows: list[tuple[Synapses, int]] = []
    for each in encoded.synapses:
        gains = each.wires.toarray()[0].tolist()
        taken = [start for other, start in rows if _meet(each, other)]
        alike = (start for other, start in rows if start not in taken and other.wires.toarray()[0].tolist() == gains)
        rows.append((each, next(alike, len(worth))))
        worth += gains if rows[-1][1] == len(worth) else []
    places = identity(len(worth))
    synapses = tuple(replace(each, wires=places[:, start : start + each.wires.shape[1]]) for each, start in rows)
    return Drive(synapses, encoded.cells, np.zeros((len(worth), encoded.shape[2]), np.int64)), np.array(worth, np.int64)


def _meet(first: Synapses, second: Synapses) -> bool:
    pairs = zip(first.factors[1:], second.factors[1:], strict=True)
    return all((np.diff(a.indptr) * np.diff(b.indptr)).any() for a, b in pairs)


def _forcing(currents: np.ndarray, fire: np.ndarray) -> np.ndarray:
    """The weights that make gates fire or not, whatever their currents are between the two in each row."""
    least, most = currents.min(axis=1), currents.max(axis=1)
    if np.abs(currents).max() >= NEURON_LIMIT // 4:  # no more than it takes, to stay within a neuron
        return np.where(fire, 1 - least, -most)
    needed = np.where(fire, 1 - least, most)
    return np.where(fire, 1, -1) * (needed > 0) * 2 ** int(needed.max()).bit_length()
