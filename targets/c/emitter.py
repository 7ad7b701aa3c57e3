"""Puts a graph's C files together."""

import re

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import output_shapes
from hcompile.compiler.passes import attention
from hcompile.targets.base import Description
from hcompile.targets.c import floats
from hcompile.targets.c.attention import Attend
from hcompile.targets.c.buffers import LINE, round_up
from hcompile.targets.c.isa import ISAS
from hcompile.targets.c.layout import FEATURE_TILE, Layout
from hcompile.targets.c.schedule import SHARES, schedule
from hcompile.targets.c.source import ELEMENTS, Functions, Lines, Tables, address, listed
from hcompile.targets.c.stages import stage_function
from hcompile.targets.c.standalone import WEIGHTS
from hcompile.templates import renderer

TEMPLATES = ("head.h", "head.c", "example.c")
PARTS = ("head_cpu.inc", "head_primitives.inc", "head_inputs.inc", "head_threads.inc")
# Names from the graph end in _out, which no keyword, macro or other name here does.
PUBLIC_NAME = re.compile(r"\b(head|HEAD)_(?!\w+\.(inc|bin)|(\w*_)?out\b)")


def files(graph: ir.Graph, description: Description, prefix: str) -> dict[str, bytes]:
    """By name. The sources are written with the prefix `head`, which `prefix` then replaces."""
    prefix = prefix.rstrip("_")
    layout, tables = Layout(graph), Tables()
    plan, inputs = schedule(layout), [floats.InputLoader(layout, value) for value in layout.inputs]
    paths, host_parts = {isa: Functions(isa, tables) for isa in ISAS}, {isa: Lines() for isa in ISAS}
    for isa, code in host_parts.items():
        floats.emit_floats(code, inputs, tables, isa)
    host_tables = set(tables.names.values())
    texts = {f"head_{isa.name}.inc": _path(layout, inputs, paths[isa], host_parts[isa]) for isa in ISAS}
    constants, weights = tables.written(host_tables)
    scratch_at = round_up(plan.own_bytes, LINE)
    shared_at = scratch_at + max(each.scratch_bytes for each in paths.values())
    shapes = output_shapes(graph)
    facts = {
        "prefix": prefix,
        "library": "head" if prefix == "head" else f"{prefix}_head",  # CMake reserves names such as `test`
        "paths": [isa.name for isa in ISAS],
        "inputs": inputs,
        "first": inputs[0],
        "arguments": ["features"] if len(inputs) == 1 else [f"input{k}" for k in range(len(inputs))],
        "elements": ELEMENTS,
        "bands": description.bands,
        "scales": _scales(graph),
        "sizes": description.sizes,
        "outputs": {name: output[0].scale.size for name, output in graph.outputs.items()},
        "locations": {name: shape[0] for name, shape in shapes.items()},
        "planar": {name for name in shapes if name in graph.specs and graph.specs[name].channels_first},
        "stages": layout.stages,
        "stage_numbers": {stage: number for number, stage in enumerate(layout.stages)},
        "phases": plan.phases,
        "scratch_at": scratch_at,
        "shared_at": shared_at,
        "memory": shared_at + plan.shared_bytes,
        "planes_bytes": max(4 * FEATURE_TILE * each.channels * (not each.channels_first) for each in inputs),
        "shares": SHARES,
        "recipe": attention if any(isinstance(op, Attend) for op in layout.ops) else None,
        "feature_tile": FEATURE_TILE,
        "weights": len(weights),
        "weights_file": WEIGHTS,
        "checksums": _checksums(weights),
    }
    render = renderer(__file__, listed=listed, address=address)
    texts |= {name: render(name, facts) for name in TEMPLATES + PARTS}
    renamed = {"head": f"{prefix}_", "HEAD": f"{prefix.upper()}_"}
    texts = {name: PUBLIC_NAME.sub(lambda found: renamed[found[1]], text) for name, text in texts.items()} | {
        "head_tables.inc": f"/* Weights and other constants. Part of head.c. */\n{constants}",
        **{name: render(name, facts) for name in ("CMakeLists.txt", "README.md")},
    }
    return {name: text.encode() for name, text in texts.items()} | ({WEIGHTS: weights} if weights else {})


def _path(layout: Layout, inputs: list[floats.InputLoader], functions: Functions, host_part: Lines) -> str:
    name = functions.isa.name
    stages = ", ".join(stage_function(layout, functions, stage) for stage in layout.stages)
    quantizers = [f"quantize{each.number}" for each in inputs if not each.is_bytes]
    hosts = ", ".join(f"{each}_{name}" for each in (*quantizers, "peak", "scale", "scale_planes"))
    lines = [f"/* The {name} path. Part of head.c. */", "#ifndef HEAD_INTEGER_ONLY", *host_part.lines, "#endif", ""]
    path = f"static const struct path path_{name} = {{{{{stages}}}, WITH_FLOATS({hosts})}};"
    return "\n".join([*lines, functions.text(), "", path, ""])


def _scales(graph: ir.Graph) -> list[np.ndarray]:
    """For the first part of each output, then the second, and so on; 0 for an output that has no more."""
    return [
        np.hstack([each[k].scale if k < len(each) else 0 * each[0].scale for each in graph.outputs.values()])
        for k in range(max(map(len, graph.outputs.values())))
    ]


def _checksums(data: bytes) -> list[int]:
    """The sum of its words, and the sum of that sum's steps, which tells their order. Both wrap at 64 bits."""
    sums = np.cumsum(np.frombuffer(data, "<u4"), dtype=np.uint64)
    return [int(sums[-1:].sum()), int(sums.sum())]
