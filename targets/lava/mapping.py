"""Maps each op of a threshold graph onto neurons and synapses, with graded spikes."""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import users
from hcompile.compiler.ir.ranges import Range, prove
from hcompile.targets.lava.bundle.network import Drive, Network, Probe, Readout, Strips
from hcompile.targets.lava.bundle.streams import START
from hcompile.targets.lava.lanes import Lanes, find_lanes, gather_lanes
from hcompile.targets.lava.netlist import Netlist, identity, is_binary, mixed, plus, ready_at, scaled, spread, total
from hcompile.targets.lava.schedule import schedule
from hcompile.targets.lava.widths import NEURON_LIMIT


class ReadCost(IntEnum):
    """What each further reader of a drive would cost."""

    STORED = 0  # neurons hold the value, so that a matrix can take the drive's place
    LOW = 1  # a few synapses a neuron
    HIGH = 2


class Form(NamedTuple):
    """A value is drive >> shift. It gets neurons only once a reader needs them."""

    drive: Drive
    cost: ReadCost
    shift: int = 0


class Mapper:
    direct_gates = 1  # so many gates may each have a copy of a costly drive

    def __init__(self, graph: ir.Graph, strips: Strips) -> None:
        self.graph, self.ranges, self.netlist = graph, prove(graph), Netlist(strips)
        self.readers = users(graph.ops, graph.output_values)
        self.forms: list[Form] = []

    def run(self) -> Network:
        graph = self.graph
        for value, op in enumerate(graph.ops):
            self.netlist.value = value
            form = self.map(op, value)
            self.forms.append(form if form.drive.synapses or form.shift else Form(form.drive, ReadCost.STORED))
            if self.is_shared(value):
                self.stored(value)
        readouts = tuple(self.readouts())
        probes = tuple(
            Probe(value, proven.grid, form.drive, form.shift)
            for value, (form, proven) in enumerate(zip(self.forms, self.ranges, strict=True))
            if proven.grid
        )
        layers, strips, inputs = schedule(self.netlist.layers), self.netlist.strips, tuple(self.netlist.inputs)
        specs = tuple(map(graph.specs.get, (graph.input.name, *graph.outputs)))
        return Network(layers, strips, graph.input.grid, graph.input_format, inputs, readouts, probes, specs)

    def readouts(self) -> Iterator[Readout]:
        """A port for each part of each output, and one for the flags."""
        netlist = self.netlist
        for name, output in self.graph.outputs.items():
            for k, (value, scale) in enumerate(output):
                drive, proven, netlist.value = self.unshifted(value).drive, self.ranges[value], value
                if not is_binary(drive):  # a finished sum is smaller to keep waiting than what it is made of
                    drive = netlist.neurons("linear", proven.magnitude, drive)
                netlist.neurons("linear", proven.magnitude, drive, name=f"{name}_{k}")
                assert proven.grid
                yield Readout(netlist.layers[-1], proven.grid, scale, name)
        netlist.neurons("linear", len(netlist.inputs), total(netlist.flags()), name=START)

    def is_shared(self, value: ir.Value) -> bool:
        return len(self.readers[value]) > 1

    def is_stored(self, value: ir.Value) -> bool:
        return self.forms[value].cost == ReadCost.STORED

    def stored(self, value: ir.Value) -> Drive:
        if not self.is_stored(value):
            reader, self.netlist.value = self.netlist.value, value
            proven = self.ranges[value]
            drive = self.store(value, self.forms[value], *proven.bounds)
            self.forms[value], self.netlist.value = Form(drive, ReadCost.STORED), reader
        return self.forms[value].drive

    def unshifted(self, value: ir.Value, most: ReadCost = ReadCost.HIGH) -> Form:
        if self.forms[value].shift or self.forms[value].cost > most:
            self.stored(value)
        return self.forms[value]

    def store(self, value: ir.Value, form: Form, least: int, most: int) -> Drive:
        """Neurons for a value that is `form`, which spans least..most, clipped to the value's own range."""
        drive, proven = form.drive, self.ranges[value]
        if form.shift:
            # A connection shifts its own sum alone, so the whole sum meets in a neuron first.
            drive = self.summed(form, least, most)
            drive = replace(drive, synapses=(replace(drive.synapses[0], shift=form.shift),))
        low, high = proven.low, proven.high
        if low.min() <= least and most <= high.max():
            return self.netlist.neurons("linear", proven.magnitude, drive)
        if not form.shift and max(-least, most) < NEURON_LIMIT <= max(high.max() - least, most - low.min()):
            # A distance from an end would not fit a neuron, so each sign is clipped apart.
            up, down = (self.netlist.neurons("relu", max(-least, most), scaled(drive, sign)) for sign in (1, -1))
            up = self.clipped(up, 0, max(most, 0), low.clip(0), high.clip(0))
            down = self.clipped(down, 0, max(-least, 0), (-high).clip(0), (-low).clip(0))
            return total([up, scaled(down, -1)])
        return self.clipped(drive, least, most, low, high)

    def summed(self, form: Form, least: int, most: int) -> Drive:
        """Neurons for a form's drive, before its shift."""
        span = (least << form.shift, ((most + 1) << form.shift) - 1)
        return self.netlist.neurons("linear", max(map(abs, span)), form.drive, span=span)

    def clipped(self, drive: Drive, least: int, most: int, low: np.ndarray, high: np.ndarray) -> Drive:
        """A ReLU for each end that the drive passes."""
        lowest, highest = int(low.min()), int(high.max())
        if least < lowest or any(each.shift for each in drive.synapses):
            most = max(most, highest)
            span = (least - int(low.max()), most - lowest)
            drive = plus(self.netlist.neurons("relu", span[1], plus(drive, -low), span=span), low)
        if most > highest:
            span = (int(high.min()) - most, highest - lowest)
            room = self.netlist.neurons("relu", span[1], plus(scaled(drive, -1), high), span=span)
            drive = plus(scaled(room, -1), high)
        return drive

    def shape(self, proven: Range) -> tuple[int, int, int]:
        return 1, self.netlist.strips.cells(proven.grid), proven.channels

    def map(self, op: ir.Op, value: ir.Value) -> Form:
        result = self.ranges[value]
        match op:
            case ir.Input() | ir.Exponent():
                # Not the input's own name, which could be that of one of a Process's attributes.
                return Form(self.port("features" if isinstance(op, ir.Input) else "exponent", result), ReadCost.STORED)
            case ir.Constant():
                return Form(self.constant(op.values), ReadCost.HIGH)
            case ir.Gather():
                source = self.ranges[op.inputs[0]].grid
                assert source
                return Form(self.resample(op.inputs[0], gather_lanes(op, source, self.netlist.strips)), ReadCost.STORED)
            case ir.Dense():
                x = self.stored(op.inputs[0]) if len(op.bias) > 1 else self.unshifted(op.inputs[0], ReadCost.LOW).drive
                return Form(plus(mixed(x, "channels", op.weight), op.bias), ReadCost.HIGH)
            case ir.Resample():
                source = self.ranges[op.inputs[0]].grid
                assert source
                lanes = find_lanes(op, source, self.netlist.strips)
                moves = all(w.min() >= 0 and w.sum(axis=1).max() <= 1 for w in (op.row_weight, op.column_weight))
                return Form(self.resample(op.inputs[0], lanes), ReadCost.STORED if moves else ReadCost.HIGH)
            case ir.Sum():
                return self.sum(op, result)
            case ir.Threshold():
                return self.threshold(op)
            case ir.Requantize():
                return self.requantize(op, value)
            case ir.Product():
                return self.product(op, value)
            case ir.Select():
                repeats = len(set(op.channels)) < len(op.channels)
                form = self.unshifted(op.inputs[0], ReadCost.LOW) if repeats else self.forms[op.inputs[0]]
                return form._replace(drive=mixed(form.drive, "channels", identity(form.drive.shape[2])[op.channels]))
            case ir.Concat():
                parts, places = [self.unshifted(x) for x in op.inputs], identity(result.channels)
                ends = np.cumsum([0, *(part.drive.shape[2] for part in parts)])
                terms = [mixed(p.drive, "channels", places[:, ends[k] : ends[k + 1]]) for k, p in enumerate(parts)]
                return Form(total(terms), max(part.cost for part in parts))
        raise TypeError(f"there is no Lava rule for {type(op).__name__}")

    def port(self, name: str, result: Range) -> Drive:
        return self.netlist.port(name, self.shape(result), result.magnitude)

    def constant(self, values: np.ndarray) -> Drive:
        """Weights from the timer, once for each distinct channel."""
        strips, grid = self.netlist.strips, values.shape[:2]
        distinct, kinds = np.unique(values.reshape(-1, values.shape[2]), axis=1, return_inverse=True)
        strip, cell = (each.ravel() for each in strips.places(grid))
        terms = []
        for kind, column in enumerate(distinct.T):
            weights = sparse.coo_array((column, (cell, strip)), (strips.cells(grid), strips.steps))
            terms.append(mixed(mixed(self.netlist.timer, "cells", weights), "channels", kinds.reshape(-1, 1) == kind))
        return total(terms)

    def sum(self, op: ir.Sum, result: Range) -> Form:
        """One term may keep its shift: y + (d >> s) = ((y << s) + d) >> s, and -(d >> s) = (2^s - 1 - d) >> s."""
        shape, shift, bias, cost = self.shape(result), 0, op.bias, ReadCost.LOW
        shifted, terms, latest = [], [], ready_at(*(self.forms[x].drive for x in op.inputs))
        for gains, x in zip(op.gains, op.inputs, strict=True):
            form = self.forms[x]
            once = form.drive.shape == shape and np.abs(gains).max() <= 1
            fits = max(result.reach + 1, 2) << form.shift < NEURON_LIMIT
            if form.shift and once and fits and not shift and gains.min() == gains.max() != 0:
                shift, sign = form.shift, int(gains[0])
                shifted.append(plus(scaled(form.drive, sign), 2**shift - 1 if sign < 0 else 0))
            else:
                waits = ready_at(form.drive) + 1 < latest and not is_binary(form.drive)  # so it had better be summed
                form = self.unshifted(x, ReadCost.HIGH if once and not waits else ReadCost.LOW)
                terms.append(mixed(spread(form.drive, shape), "channels", sparse.diags(gains, dtype=np.int64)))
            cost = max(cost, form.cost)
        return Form(plus(total([*shifted, *(scaled(term, 2**shift) for term in terms)]), bias << shift), cost, shift)

    def threshold(self, op: ir.Threshold) -> Form:
        """One gate a threshold, firing above 0. Those up to 0 fire when x is below them, so that 0 sends nothing."""
        x = self.unshifted(op.inputs[0], ReadCost.HIGH if op.steps.size <= self.direct_gates else ReadCost.STORED).drive
        source = self.ranges[op.inputs[0]]
        low, high = source.bounds
        thresholds = op.thresholds.clip(low, high + 1)[:, None]
        signs = np.where(thresholds > 0, 1, -1)
        drive, bias = mixed(x, "wires", signs), gate_bias(signs, thresholds)
        ends = signs * np.array([low, high]) + bias
        if source.magnitude < NEURON_LIMIT < -ends.min() and not is_binary(x):
            # A distance from a threshold would not fit a neuron, so each gate hears its own side of 0 alone.
            sides = self.netlist.neurons("relu", source.magnitude, mixed(x, "wires", np.array([[1], [-1]])))
            drive, ends = mixed(sides, "wires", signs == [1, -1]), np.array([-source.magnitude, source.magnitude])
        gates = self.netlist.neurons("gate", 1, plus(drive, bias), span=(int(ends.min()), int(ends.max())))
        at_zero = op.base + int(op.steps[signs[:, 0] < 0].sum())
        cost = ReadCost.LOW if op.steps.size == 1 else ReadCost.HIGH
        return Form(plus(mixed(gates, "wires", signs.T * op.steps), at_zero), cost)

    def requantize(self, op: ir.Requantize, value: ir.Value) -> Form:
        """Shifts add up: ((d >> s) + half) >> t = (d + (half << s)) >> (s + t)."""
        source, x = self.ranges[op.inputs[0]], self.forms[op.inputs[0]]
        if (source.magnitude + op.half + 1) << x.shift >= NEURON_LIMIT:
            x = self.unshifted(op.inputs[0])
        if op.shift:
            x = Form(plus(x.drive, op.half << x.shift), max(x.cost, ReadCost.LOW), x.shift + op.shift)
        least, most = int(op.unclipped(source.low).min()), int(op.unclipped(source.high).max())
        if op.low <= least and most <= op.high:
            return x
        return Form(self.store(value, x, least, most), ReadCost.STORED)

    def product(self, op: ir.Product, value: ir.Value) -> Form:
        result = self.ranges[value]
        factors = [spread(self.stored(x), self.shape(result)) for x in dict.fromkeys(op.inputs)]
        neurons = self.netlist.neurons("product" if factors[1:] else "square", result.magnitude, *factors)
        return Form(neurons, ReadCost.STORED)

    def resample(self, value: ir.Value, lanes: Lanes) -> Drive:
        """A lane whose weight changes from strip to strip goes through neurons that multiply it by a clock."""
        x, magnitude = self.stored(value), self.ranges[value].magnitude
        if x.bias.any():  # its sum over the taps would differ from place to place
            x = self.netlist.neurons("linear", magnitude, x)
            self.forms[value] = Form(x, ReadCost.STORED)
        steady = lanes.is_steady(even_when_idle=False)
        terms = [lanes.only(steady).steady(x)]
        if not steady.all():
            copies, pattern, gather = lanes.only(~steady).gated(x)
            clock = spread(self.netlist.clock("linear", pattern), copies.shape)
            weighted = self.netlist.neurons("product", magnitude * int(np.abs(pattern).max()), copies, clock)
            terms.append(mixed(weighted, "cells", gather))
        return total(terms)


def gate_bias(signs: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """sign * x + this is above 0 where x >= threshold for a sign of 1, and where x < threshold for -1."""
    return np.where(signs > 0, 1 - thresholds, thresholds)
