"""Maps each op of a threshold graph onto neurons and synapses."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from hcompile.compiler import ir
from hcompile.compiler.passes import users
from hcompile.compiler.ranges import Range, prove
from hcompile.targets.lava.bundle.streams import strip_layout
from hcompile.targets.lava.netlist import Drive, Layer, Netlist, Synapses, identity, total

WORK_A_STEP = 28_000_000  # in synapses. A step costs the simulator a fixed time, and each synapse memory.
NEURON_COST = 8


def choose_steps(graph: ir.Graph) -> int:
    """The fewest steps an image whose strips fit the budget, and divide its rows if they can."""
    work = 0
    for op, proven in zip(graph.ops, prove(graph), strict=True):
        gates = op.steps.size if isinstance(op, ir.Threshold) else 0
        synapses = int(np.count_nonzero(op.weight)) if isinstance(op, ir.Dense) else 0
        work += proven.locations * (synapses + NEURON_COST * proven.channels * (1 + gates))
    rows = graph.features.grid[0]
    fewest = min(-(-work // WORK_A_STEP), rows)
    return next((steps for steps in range(fewest, 2 * fewest) if rows % steps == 0), -(-rows // (rows // fewest)))


class Mapper:
    def __init__(self, graph: ir.Graph, steps: int) -> None:
        self.ranges, self.netlist = prove(graph), Netlist(steps)
        self.drives: list[Drive] = []
        self.holders: dict[ir.Value, tuple[Layer, int]] = {}  # the layer that holds a value, plus this much
        for value, (op, readers) in enumerate(zip(graph.ops, users(graph.ops, graph.output_values), strict=True)):
            self.drives.append(self.map(op, self.ranges[value]))
            if isinstance(op, ir.Product) or (
                isinstance(op, ir.Requantize) and op.shift and self.drives[value].is_view
            ):
                self.note(value, self.drives[value])
            if len(readers) > 1:
                self.view(value)
        held = [[self.view(band.outputs[role].value) for band in graph.bands] for role in range(len(ir.OUTPUT_NAMES))]
        self.latency = 1 + max(drive.synapses[0].ready for bands in held for drive in bands)
        for name, bands in zip(ir.OUTPUT_NAMES, held, strict=True):
            for drive in bands:
                self.netlist.neurons("linear", ir.OUTPUT_LIMIT, drive, not_before=self.latency).name = name

    def view(self, value: ir.Value) -> Drive:
        """The value as neurons that hold it."""
        if not self.drives[value].is_view:
            self.drives[value] = self.held(self.drives[value], self.ranges[value].magnitude)
            self.note(value, self.drives[value])
        return self.drives[value]

    def note(self, value: ir.Value, held: Drive, added: int = 0) -> None:
        self.holders.setdefault(value, (held.synapses[0].source, added))

    def cheap(self, value: ir.Value) -> Drive:
        return self.view(value) if self.drives[value].costly else self.drives[value]

    def held(self, drive: Drive, magnitude: int) -> Drive:
        return Drive.of(self.netlist.neurons("linear", magnitude, drive))

    def map(self, op: ir.Op, result: Range) -> Drive:
        cells = self.netlist.cells(result.grid)
        match op:
            case ir.Features() | ir.Exponent():
                port = Layer("port", cells, result.channels, result.magnitude, 0, name=type(op).__name__.lower())
                return Drive.of(self.netlist.add(port))
            case ir.Dense():
                return replace(self.view(op.inputs[0]).mixed(op.weight, op.bias), costly=True)
            case ir.Resample():
                return self.resample(op, result)
            case ir.Sum():
                terms = [
                    (self.cheap(x) if np.abs(gains).max() == 1 else self.view(x))
                    .spread(cells, result.channels)
                    .mixed(sparse.diags(gains, dtype=np.int64))
                    for gains, x in zip(op.gains, op.inputs, strict=True)
                ]
                return total(terms).plus(op.bias)
            case ir.Threshold():
                return self.threshold(op, result)
            case ir.Requantize():
                return self.requantize(op, result)
            case ir.Product():
                factors = (self.view(x).spread(cells, result.channels) for x in op.inputs)
                return Drive.of(self.netlist.neurons("product", result.magnitude, *factors))
            case ir.Select():
                return self.cheap(op.inputs[0]).mixed(identity(self.ranges[op.inputs[0]].channels)[op.channels])
            case ir.Concat():
                ends = np.cumsum([0, *(self.ranges[x].channels for x in op.inputs)])
                places = identity(result.channels)
                return total([self.cheap(x).mixed(places[:, ends[k] : ends[k + 1]]) for k, x in enumerate(op.inputs)])
        raise TypeError(f"there is no Lava rule for {type(op).__name__}")

    def threshold(self, op: ir.Threshold, result: Range) -> Drive:
        """One gate a threshold and channel. Lava fires above 0, so x >= t is x + 1 - t > 0."""
        each_channel = identity(result.channels)
        fan_out = sparse.kron(each_channel, np.ones((op.steps.size, 1), np.int64))
        drive = self.view(op.inputs[0]).mixed(fan_out, np.tile(1 - op.thresholds, result.channels))
        gates = Drive.of(self.netlist.neurons("gate", 1, drive))
        return replace(gates.mixed(sparse.kron(each_channel, op.steps[None]), op.base), costly=True)

    def requantize(self, op: ir.Requantize, result: Range) -> Drive:
        source = self.ranges[op.inputs[0]]
        least, most = ((int(end) + op.half) >> op.shift for end in (source.low.min(), source.high.max()))
        if op.shift:
            # A connection shifts its whole sum, so that sum and the half for rounding meet in a neuron first.
            drive = self.held(self.drives[op.inputs[0]].plus(op.half), source.magnitude + op.half)
            self.note(op.inputs[0], drive, op.half)
            drive = replace(drive, synapses=(replace(drive.synapses[0], shift=op.shift),))
        else:
            drive = self.cheap(op.inputs[0])
        if op.low <= least and most <= op.high:
            return self.held(drive, result.magnitude) if op.shift else drive
        # clip(x) = low + relu(x - low) - relu(x - high)
        each_channel = identity(result.channels)
        low = max(op.low, min(least, op.high))
        limits = [low, op.high] if most > op.high else [low]
        copies = sparse.vstack([each_channel] * len(limits))
        rectified = self.netlist.neurons(
            "relu", abs(most - low), drive.mixed(copies, -np.repeat(limits, result.channels))
        )
        return Drive.of(rectified).mixed(sparse.hstack([each_channel, -each_channel][: len(limits)]), low)

    def resample(self, op: ir.Resample, result: Range) -> Drive:
        """Columns are synapses. Rows come from nearby strips, in lanes whose weight may change from strip to strip."""
        x, source, steps = self.view(op.inputs[0]).synapses[0], self.ranges[op.inputs[0]], self.netlist.steps
        assert source.grid and result.grid
        (height, width), cells = source.grid, self.netlist.cells(result.grid)
        (in_strip, in_slot), (out_strip, out_slot) = strip_layout(height, steps), strip_layout(result.grid[0], steps)
        rows = ir.tap_matrix(op.row_index, op.row_weight, height)
        columns = ir.tap_matrix(op.column_index, op.column_weight, width)
        lanes: dict[tuple[int, int, int], np.ndarray] = {}
        for to, origin in zip(*np.nonzero(rows), strict=True):
            lane = (int(in_strip[origin] - out_strip[to]), int(in_slot[origin]), int(out_slot[to]))
            lanes.setdefault(lane, np.zeros(steps, np.int64))[out_strip[to]] = rows[to, origin]
        in_slots, out_slots = np.eye(in_slot.max() + 1, dtype=np.int64), np.eye(out_slot.max() + 1, dtype=np.int64)
        steady = {lane: w for lane, w in lanes.items() if (w[out_strip[out_slot == lane[2]]] == w[w != 0][0]).all()}
        varying = [lane for lane in lanes if lane not in steady]

        def reading(ahead: int, across_rows: np.ndarray, across_columns: np.ndarray) -> Synapses:
            across_cells = sparse.csr_array(sparse.kron(across_rows, across_columns), dtype=np.int64)
            return replace(x, across_cells=across_cells @ x.across_cells, ahead=ahead)

        synapses = [
            reading(ahead, np.outer(out_slots[to], in_slots[origin]) * weights[weights != 0][0], columns)
            for (ahead, origin, to), weights in steady.items()
        ]
        no_bias = np.zeros(result.channels, np.int64)
        if varying:
            each_lane, whole_row = np.eye(len(varying), dtype=np.int64), np.eye(width, dtype=np.int64)
            taps = tuple(
                reading(ahead, np.outer(each_lane[k], in_slots[origin]), whole_row)
                for k, (ahead, origin, _) in enumerate(varying)
            )
            pattern = np.stack([lanes[lane] for lane in varying], axis=1).repeat(width, axis=1)
            peak, ready = int(np.abs(pattern).max()), max(tap.ready for tap in taps)
            weights = self.netlist.add(Layer("source", pattern.shape[1], 1, peak, ready, pattern=pattern))
            factors = Drive(taps, weights.cells, no_bias), Drive.of(weights).spread(weights.cells, result.channels)
            weighted = self.netlist.neurons("product", source.magnitude * peak, *factors)
            gather = sparse.csr_array(sparse.kron(out_slots[:, [to for _, _, to in varying]], columns), dtype=np.int64)
            synapses.append(Synapses(weighted, gather, identity(result.channels)))
        nothing = reading(0, np.zeros((len(out_slots), len(in_slots)), np.int64), columns)
        return Drive(tuple(synapses) or (nothing,), cells, no_bias, costly=True)
