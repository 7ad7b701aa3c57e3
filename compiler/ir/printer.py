"""A threshold graph as text: one line an op, and a summary of its size and widths."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.circuit import measure_circuit
from hcompile.compiler.ir.ranges import prove, signed_bits
from hcompile.compiler.ir.storage import stored_weights, weight_bytes
from hcompile.terminal import plain


def format_graph(graph: ir.Graph) -> str:
    rows = [
        (
            f"%{value} = {type(op).__name__}({', '.join(f'%{x}' for x in op.inputs)})",
            _details(op),
            "x".join(map(str, (*(proven.grid or ()), proven.channels))),
            f"i{proven.bits}",
            f"[{proven.low.min()}, {proven.high.max()}]",
            f"# {plain(label)}",
        )
        for value, (op, proven, label) in enumerate(zip(graph.ops, prove(graph), graph.labels, strict=True))
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"{name} = {', '.join(f'%{part.value}' for part in output)}" for name, output in graph.outputs.items()]
    return "\n".join(lines)


def summarise(graph: ir.Graph) -> dict[str, str]:
    ranges = prove(graph)
    weights = stored_weights(graph)
    return {
        "ops": str(len(graph.ops)),
        "input": describe_input(graph),
        "stored weights": (
            f"{sum(w.size for w in weights):,} ({sum(np.count_nonzero(w) for w in weights):,} nonzero), "
            f"{weight_bytes(graph):,} bytes packed"
        ),
        "thresholds": f"{sum(op.steps.size for op in graph.ops if isinstance(op, ir.Threshold)):,} listed",
        "widest value": f"{max(proven.bits for proven in ranges)} bits",
        **({"decision circuit": str(circuit)} if (circuit := measure_circuit(graph)) else {}),
    }


def describe_input(graph: ir.Graph) -> str:
    def described(value: ir.Value, op: ir.Input) -> str:
        bits = int((op.high - op.low).max()).bit_length()
        shape = f"{len(op.scale)} x {op.grid[0]} x {op.grid[1]}, {bits} bits"
        how = "scaled for each image within" if graph.format_of(value).max_exponent else "calibrated for"
        return f"{shape}, {how} {op.floor.min():.4g} .. {op.ceiling.max():.4g}"

    return "; ".join(described(value, op) for value, op in graph.inputs.items())


def _details(op: ir.Op) -> str:
    match op:
        case ir.Input():
            return op.name
        case ir.Dense() | ir.Conv():
            bits = signed_bits(int(op.weight.min()), int(op.weight.max()))
            weights = f"{op.weight.shape[0]}x{op.weight.shape[1]} i{bits}, {np.count_nonzero(op.weight)} nonzero"
            return weights if isinstance(op, ir.Dense) else f"{weights}, {_window(op.window)}, groups {op.groups}"
        case ir.MaxPool():
            return _window(op.window)
        case ir.MatMul():
            return f"over {op.over}, heads {op.heads}"
        case ir.Resample():
            return f"{op.row_index.shape[1]}x{op.column_index.shape[1]} taps"
        case ir.Sum():
            return f"gains {', '.join(map(_span, op.gains))}" + (f"; bias {_span(op.bias)}" if op.bias.any() else "")
        case ir.Threshold():
            return f"{op.steps.size} steps at {_span(op.thresholds)}"
        case ir.Requantize():
            return f">> {op.shift}" if op.shift else "clip"
        case ir.Select():
            return f"channels {_span(op.channels)}"
    return ""


def _window(window: ir.Window) -> str:
    return "window {}x{}, stride {}x{}".format(*window.kernel, *window.stride)


def _span(values: np.ndarray) -> str:
    return str(values.min()) if values.min() == values.max() else f"{values.min()}..{values.max()}"
