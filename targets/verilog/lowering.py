"""A threshold graph as a netlist of streaming units."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, prove, reachable_steps
from hcompile.targets.integer_io import input_ports, output_ports
from hcompile.targets.verilog.netlist import Netlist, Stream, Unit, bits_of
from hcompile.targets.verilog.schedule import Schedule, Source, ring_of

SLACK = 32  # words of a queue beyond its need, which hide the other path's registers


def build_netlist(graph: ir.Graph) -> Netlist:
    return Lowering(graph).netlist


class Lowering:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.ranges, self.netlist = graph, prove(graph), Netlist()
        self.sources = [Source(frozenset(), np.zeros(self.ranges[0].locations, np.int64))]
        self.queues: list[tuple[Unit, frozenset[int]]] = []
        self.streams: list[Stream] = []
        netlist = self.netlist
        # Inner names begin with _, as no port's does.
        for value, op in enumerate(graph.ops):
            label = re.sub(r"[^A-Za-z0-9_ .,/+-]", "?", graph.labels[value])
            netlist.scope, netlist.comment = f"_v{value}", f"%{value} = {type(op).__name__}: {label}"
            self.streams.append(self.lower(op, self.ranges[value]))
        # Through a queue, an output's valid depends on no other port's ready.
        netlist.scope, netlist.comment = "_out", "The outputs"
        for name, output in output_ports(graph).items():
            netlist.outputs[name] = netlist.add("fifo", [self.streams[output.value]], {"WORDS": 2}, name=name)
        schedule = Schedule(self.sources)
        for queue, reader in self.queues:
            stream = queue.output
            queue.parameters["WORDS"] = schedule.backlog(stream.sources, reader) * stream.channels + SLACK

    def lower(self, op: ir.Op, result: Range) -> Stream:
        add, rom, bits = self.netlist.add, self.netlist.rom, result.bits
        if not op.inputs:
            name, sources = input_ports(self.graph)[len(self.streams)], {0} if result.grid else set()
            self.netlist.inputs[name] = Stream(name, bits, result.channels, result.grid, frozenset(sources))
            return self.netlist.inputs[name]
        inputs = [self.streams[source] for source in op.inputs]
        x = inputs[0]
        match op:
            case ir.Dense():
                width = bits_of(op.weight)
                sizes = {"W": width, "CHANNELS": x.channels, "OUTPUTS": result.channels}
                sums = add("dense", [x], sizes | {"FILE": rom(op.weight.T, width)}, bits=bits, channels=result.channels)
                return self.constant(sums, op.bias, bits, multiply=False)
            case ir.Resample():
                axes = [(0, op.row_index, op.row_weight), (1, op.column_index, op.column_weight)]
                narrowing = x.grid is not None and len(op.column_index) < x.grid[1]
                for axis in axes[::-1] if narrowing else axes:  # whole rows are kept where they are shorter
                    x = self.taps(x, *axis, bits)
                return x
            case ir.Sum():
                terms = [self.constant(x, gain, bits, multiply=True) for x, gain in zip(inputs, op.gains, strict=True)]
                total = _tree(partial(self.pair, most_bits=bits, multiply=False), terms)
                return self.constant(self.widened(total, result.channels), op.bias, bits, multiply=False)
            case ir.Threshold():
                return self.threshold(x, op, bits)
            case ir.Requantize():
                limits = {"SHIFT": op.shift, "LOW": int(result.low.min()), "HIGH": int(result.high.max())}
                return add("requantize", [x], limits, bits=bits)
            case ir.Product() if op.inputs[0] == op.inputs[1]:
                return add("square", [x], {}, bits=bits)
            case ir.Product():
                return self.pair(x, inputs[1], bits, multiply=True)
            case ir.Select() if op.is_slice:
                ends = {"CHANNELS": x.channels, "FIRST": int(op.channels[0]), "LAST": int(op.channels[-1])}
                return add("slice", [x], ends, bits=bits, channels=result.channels)
            case ir.Select():
                order = rom(op.channels, max((x.channels - 1).bit_length(), 1))
                picks = {"CHANNELS": x.channels, "PICKS": result.channels, "FILE": order}
                return add("replay", [x], picks, bits=bits, channels=result.channels)
            case ir.Concat():
                return _tree(self.concat, inputs)
        raise TypeError(f"there is no Verilog rule for {type(op).__name__}")

    def constant(self, x: Stream, values: np.ndarray, most_bits: int, multiply: bool) -> Stream:
        if (values == int(multiply)).all():
            return x
        width = bits_of(values)
        if (values == values[0]).all():
            operand: dict[str, int | str] = {"VALUE": int(values[0])}
        else:
            x = self.widened(x, len(values))
            operand = {"CHANNELS": len(values), "FILE": self.netlist.rom(values, width)}
        bits = min(_result_bits(x.bits, width, multiply), most_bits)
        return self.netlist.add("constant", [x], {"MULTIPLY": int(multiply), "BITS": width} | operand, bits=bits)

    def widened(self, x: Stream, channels: int, grid: ir.Grid | None = None) -> Stream:
        """Repeated over channels, and over the locations of `grid` if it has none."""
        times = channels // x.channels * (grid[0] * grid[1] if grid and not x.grid else 1)
        if times == 1:
            return x
        sizes = {"CHANNELS": x.channels, "PICKS": x.channels, "TIMES": times}
        return self.netlist.add("replay", [x], sizes, channels=channels, grid=x.grid or grid)

    def queued(self, x: Stream, reader: frozenset[int]) -> Stream:
        queued = self.netlist.add("fifo", [x], {})
        self.queues.append((self.netlist.units[-1], reader))
        return queued

    def pair(self, a: Stream, b: Stream, most_bits: int, multiply: bool) -> Stream:
        sources, channels, grid = a.sources | b.sources, max(a.channels, b.channels), a.grid or b.grid
        inputs = [self.widened(self.queued(x, sources), channels, grid) for x in (a, b)]
        bits = min(_result_bits(a.bits, b.bits, multiply), most_bits)
        return self.netlist.add("pair", inputs, {"MULTIPLY": int(multiply)}, bits=bits, sources=sources, grid=grid)

    def concat(self, a: Stream, b: Stream) -> Stream:
        sources, channels = a.sources | b.sources, a.channels + b.channels
        inputs, sizes = [self.queued(x, sources) for x in (a, b)], {"CHANNELS": channels, "FROM_A": a.channels}
        return self.netlist.add("concat", inputs, sizes, bits=max(a.bits, b.bits), channels=channels, sources=sources)

    def taps(self, x: Stream, axis: int, index: np.ndarray, weight: np.ndarray, most_bits: int) -> Stream:
        assert x.grid is not None
        (rows, columns), size = x.grid, x.grid[axis]
        matrix = ir.tap_matrix(index, weight, size)
        if np.array_equal(matrix, np.eye(size)):
            return x
        ring, rom = ring_of(matrix), self.netlist.rom
        if axis == 0:
            grid, block, needs = (len(matrix), columns), columns * x.channels, np.repeat(ring.needed * columns, columns)
        else:
            grid, block = (rows, len(matrix)), x.channels
            needs = np.add.outer(np.arange(rows) * columns, ring.needed).ravel()
        self.sources.append(Source(x.sources, needs))
        width = bits_of(ring.weights)
        sizes = {"W": width, "INPUTS": size, "OUTPUTS": len(matrix), "BLOCK": block, "SLOTS": ring.weights.shape[1]}
        plan = rom(np.stack([ring.needed, ring.allowed], axis=1), size.bit_length())
        bits = min(x.bits + int(np.abs(matrix).sum(axis=1).max()).bit_length(), most_bits)
        tables, own = {"PLAN": plan, "WEIGHTS": rom(ring.weights, width)}, frozenset({len(self.sources) - 1})
        return self.netlist.add("taps", [x], sizes | tables, bits=bits, grid=grid, sources=own)

    def threshold(self, x: Stream, op: ir.Threshold, bits: int) -> Stream:
        add, rom, width = self.netlist.add, self.netlist.rom, x.bits
        thresholds, levels = reachable_steps(op, self.ranges[op.inputs[0]])
        rounds = max(len(thresholds).bit_length(), 1)
        thresholds = np.pad(thresholds, (0, 2**rounds - 1 - len(thresholds)), constant_values=2 ** (width - 1))
        for stride in 2 ** np.arange(rounds)[::-1]:
            middles = rom(thresholds[stride - 1 :: 2 * stride], width + 1)
            x = add("search", [x], {"X": width, "FILE": middles}, bits=x.bits + 1)
        table = rom(np.pad(levels, (0, 2**rounds - len(levels))), bits)
        return add("level", [x], {"X": width, "FILE": table}, bits=bits)


def _result_bits(a: int, b: int, multiply: bool) -> int:
    return a + b if multiply else max(a, b) + 1


def _tree(join: Callable[[Stream, Stream], Stream], streams: Sequence[Stream]) -> Stream:
    half = len(streams) // 2
    return join(_tree(join, streams[:half]), _tree(join, streams[half:])) if half else streams[0]
