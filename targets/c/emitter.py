"""Puts a graph's C files together."""

import re

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host
from hcompile.targets.base import Description
from hcompile.targets.c import floats
from hcompile.targets.c.dense import Products
from hcompile.targets.c.elementwise import emit_elementwise
from hcompile.targets.c.isa import ISAS, Isa
from hcompile.targets.c.layout import FEATURE_TILE, Layout
from hcompile.targets.c.schedule import SHARES, schedule
from hcompile.targets.c.source import ELEMENTS, Lines, Tables, address, listed
from hcompile.templates import renderer

TEMPLATES = ("head.h", "head.c", "head_primitives.inc", "example.c")
# Names from the graph end in _out, which no keyword, macro or other name here does.
PUBLIC_NAME = re.compile(r"\b(head|HEAD)_(?!\w+\.inc|(\w*_)?out\b)")


def sources(graph: ir.Graph, description: Description, prefix: str) -> dict[str, str]:
    """By file name. The sources are written with the prefix `head`, which `prefix` then replaces."""
    prefix = prefix.rstrip("_")
    layout, tables = Layout(graph), Tables()
    tasks, memory = schedule(layout)
    texts = {f"head_{isa.name}.inc": _path(layout, tables, isa) for isa in ISAS}
    form, first = graph.input_format, layout.buffers[0]
    margin = 0 if form.max_exponent else host.MOST_EXCESS * (form.ceiling.astype(float) - form.floor) / 2
    largest = np.finfo(np.float32).max
    with np.errstate(over="ignore"):
        exponent_limits = form.exponent_limits().astype(np.float32).view(np.int32)
    facts = {
        "prefix": prefix,
        "library": "head" if prefix == "head" else f"{prefix}_head",  # CMake reserves names such as `test`
        "paths": [isa.name for isa in ISAS],
        "grid": graph.input.grid,
        "form": form,
        "least": np.clip(form.floor - margin, -largest, largest).astype(np.float32),
        "most": np.clip(form.ceiling + margin, -largest, largest).astype(np.float32),
        "exponent_limits": exponent_limits,
        "multiplies": form.has_exact_reciprocals(),
        "input": first,
        "element": ELEMENTS[first.bits],
        "extreme_words": floats.extreme_words(layout),
        "bands": description.bands,
        "scales": [np.hstack([part.scale for part in parts.values()]) for parts in layout.parts],
        "sizes": description.sizes,
        "outputs": {name: output[0].scale.size for name, output in graph.outputs.items()},
        "locations": sum(stage.locations for stage in layout.stages if stage.band is not None),
        "stages": layout.stages,
        "tasks": tasks,
        "memory": memory,
        "shares": SHARES,
        "feature_tile": FEATURE_TILE,
    }
    render = renderer(__file__, listed=listed)
    texts |= {name: render(name, facts) for name in TEMPLATES}
    renamed = {"head": f"{prefix}_", "HEAD": f"{prefix.upper()}_"}
    return {name: PUBLIC_NAME.sub(lambda found: renamed[found[1]], text) for name, text in texts.items()} | {
        "head_tables.inc": f"/* Weights and other constants. Part of head.c. */\n{tables.text()}",
        **{name: render(name, facts) for name in ("CMakeLists.txt", "README.md")},
    }


def _path(layout: Layout, tables: Tables, isa: Isa) -> str:
    code, products = Lines(), Products(layout, tables, isa)
    code("#ifndef HEAD_INTEGER_ONLY")
    floats.emit_floats(code, layout, tables, isa)
    code("#endif")
    names, first_location = [], 0
    for number, stage in enumerate(layout.stages[1:], start=1):
        names.append(f"stage{number}_{isa.name}")
        code("")
        with code.block(f"{isa.prefix} void {names[-1]}(struct pass *pass, uint32_t start, int count)"):
            code("unsigned char *const memory = pass->memory;")
            for value in (value for value in stage.members if value in layout.buffers):
                code(f"/* %{value} = {type(layout.ops[value]).__name__} */")
                if isinstance(layout.ops[value], ir.Dense):
                    products.emit(code, value)
                else:
                    emit_elementwise(code, layout, tables, isa, value)
            for output, value in enumerate(layout.outputs(stage)):
                where = f"{address(layout.buffers[value])}, {layout.buffers[value].stride}"
                code(f"deliver(pass, {stage.band}, {output}, {where}, start + {first_location}, count);")
        first_location += 0 if stage.band is None else stage.locations
    host_part = ", ".join(f"{name}_{isa.name}" for name in ("quantize", "peak", "scale"))
    code("", f"static const struct path path_{isa.name} = {{{{{', '.join(names)}}}, WITH_FLOATS({host_part})}};")
    return "\n".join([f"/* The {isa.name} path. Part of head.c. */", *products.functions.lines, *code.lines, ""])
