"""From recorded calls to a float graph, which is checked against torch's own run of those calls."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from hcompile.compiler import ir
from hcompile.compiler.detector import INPUT_NAME, OUTPUT_NAMES
from hcompile.compiler.frontend.exported import layouts
from hcompile.compiler.frontend.exported.calls import MAX_ELEMENTS, Exported, Placeholder, replay
from hcompile.compiler.frontend.exported.index_tensor import MOST_CHANNELS, IndexTensor, Tracker
from hcompile.compiler.frontend.exported.liveness import live_calls, written_through_views
from hcompile.compiler.frontend.exported.outputs import Reading, Returned, channels_last, find_outputs
from hcompile.compiler.frontend.exported.rules import Rules
from hcompile.compiler.ir.floatgraph import FloatGraph, FloatInput, FloatOutput
from hcompile.compiler.ir.host import TensorSpec
from hcompile.errors import InputError, prefixed
from hcompile.settings import FRAME_LOGITS

LARGE = 2**22  # elements of the input, beyond which the check saves memory


class Network(NamedTuple):
    graph: FloatGraph
    specs: dict[str, TensorSpec]


def convert(exported: Exported, grid: ir.Grid, outputs: str | None, box_form: str | None = None) -> Reading:
    """A head."""
    shapes = [each.shape for each in exported.listing.inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4 or not shapes[0][1]:
        raise InputError(f"a head must take one tensor of features [N, C, H, W], with a fixed C; it takes {shapes}")
    images, channels, *sides = shapes[0]
    if any(side not in (None, wanted) for side, wanted in zip(sides, grid, strict=True)):
        raise InputError(f"it was exported for a {sides[0]}x{sides[1]} grid, not {grid[0]}x{grid[1]}")
    shape = (images or 1, channels or 0, *grid)
    exported, first = _live(exported, exported.listing.outputs), FloatInput((), INPUT_NAME, grid, shape[1])
    graph, returned = _follow(exported, shape[0], {first: TensorSpec(INPUT_NAME, (1, *shape[1:]), True)})
    reading = find_outputs(graph, returned, outputs, box_form == FRAME_LOGITS)
    _check_head(exported, reading, shape)
    return reading


def convert_network(
    exported: Exported, keep: Sequence[str] | None = None, shapes: Sequence[Sequence[int]] | None = None
) -> Network:
    """Any program. `keep` chooses outputs by name: the keys and positions that lead to each, joined by dots.

    `shapes` settles the inputs' dynamic axes. Each is one image's, with a first axis of 1.
    """
    named = {".".join(path) or "output": (path, name) for path, name in exported.listing.outputs}
    if unknown := [name for name in keep or () if name not in named]:
        raise InputError(f"it has no output {unknown[0]}; its outputs are {', '.join(named)}")
    if not (kept := list(dict.fromkeys(keep or named))):
        raise InputError("it returns no tensor")
    exported = _live(exported, [named[name] for name in kept])
    names = layouts.identifiers([*(each.name for each in exported.listing.inputs), *kept])
    images, inputs = layouts.read_inputs(layouts.with_shapes(exported.listing, shapes), names)
    graph, returned = _follow(exported, images, inputs)
    specs, outputs = {op.name: spec for op, spec in inputs.items()}, {}
    for name, text, (_, x) in zip(names[len(inputs) :], kept, returned, strict=True):
        with prefixed(f"cannot use its output {text}"):
            values, spec = layouts.read_output(graph, x, text)
        outputs[name], specs[name] = FloatOutput(tuple(values)), spec._replace(batch=specs[names[0]].batch)
    network = Network(graph.finish(outputs), specs)
    # Rounding errors may grow past the tolerance in a deep network, so the slower float64 has the last word.
    check = partial(_network_fault, exported, network, images)
    if fault := check(torch.float32) and check(torch.float64):
        raise InputError(fault)
    return network


def _live(exported: Exported, outputs: list[tuple[list[str], str]]) -> Exported:
    return Exported(live_calls(replace(exported.listing, outputs=outputs)), exported.tensors)


def _follow(exported: Exported, images: int, inputs: dict[FloatInput, TensorSpec]) -> tuple[Tracker, Returned]:
    for op, spec in inputs.items():
        if not 0 < images * math.prod(spec.shape) <= MAX_ELEMENTS or op.channels > MOST_CHANNELS:
            advice = "export it with a batch of one" if images > 1 else f"the limit is {MAX_ELEMENTS:,} elements"
            raise InputError(f"its input {[images * spec.shape[0], *spec.shape[1:]]} is too large; {advice}")
    # A mask may hold -inf.
    if name := next((name for name, each in exported.tensors.items() if not (each < math.inf).all()), None):
        raise InputError(f"tensor {name} holds NaN or infinity")
    first, *others = inputs
    graph, written = Tracker(first, images), written_through_views(exported.listing)
    graph.has_tokens = any(len(spec.shape) == 3 and op.grid[0] == 1 for op, spec in inputs.items())
    values = [0, *map(graph.add, others)]

    def as_given(value: ir.Value, spec: TensorSpec, given: Placeholder) -> IndexTensor:
        graph.in_full = given.name in written
        x = graph.as_maps(value) if spec.channels_first else graph.as_tokens(value)
        return x.map(lambda part: part.reshape(-1, *spec.shape[1:]))

    given = list(map(as_given, values, inputs.values(), exported.listing.inputs))
    returned = replay(exported, lambda: given, Rules(graph, written), torch.float64)
    graph.in_full = False
    return graph, returned


def run_by_torch(exported: Exported, inputs: Callable[[], list[torch.Tensor]], dtype: torch.dtype) -> list[Any]:
    def perform(_: object, op: Any, given: list[Any]) -> Any:
        return given[0].copy_(op(*given)) if op.in_place else op(*given)

    return [tensor for _, tensor in replay(exported, inputs, perform, dtype)]


def _fault(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> str | None:
    """It overwrites both."""
    if not theirs.isfinite().all():
        return f"it gives NaN or infinity in {name} on ordinary inputs"
    # Not the largest difference: a value on the edge of a step may fall either way.
    if ours.shape != theirs.shape or not ours.sub_(theirs).abs_().mean() <= 1e-4 * theirs.abs_().mean():
        return f"hcompile cannot follow how it computes {name}: the result differs from torch's"
    return None


def _network_fault(exported: Exported, network: Network, images: int, dtype: torch.dtype) -> str | None:
    graph, specs = network
    random, given, maps = np.random.default_rng(0), [], []
    for op in graph.inputs.values():
        shape = (images * specs[op.name].shape[0], *specs[op.name].shape[1:])
        x = random.integers(256, size=shape, dtype=np.uint8) if op.is_pixels else random.random(shape, np.float32)
        given.append(torch.tensor(x, dtype=None if op.is_pixels else dtype))
        maps.append(torch.tensor(specs[op.name].to_maps(x, op.grid), dtype=dtype))
    direct, values = run_by_torch(exported, lambda: given, dtype), graph.evaluate(maps, outputs_only=True)
    for (name, output), theirs in zip(graph.outputs.items(), direct, strict=True):
        rows = torch.cat([values[x].flatten(1, 2) for x in output.values], dim=1)
        ours = (rows.mT if specs[name].channels_first else rows).flatten()
        if fault := _fault(specs[name].name, ours, theirs.flatten().to(dtype, copy=True)):
            return fault
    return None


def _check_head(exported: Exported, reading: Reading, shape: tuple[int, ...]) -> None:
    head, dtype = reading.graph, torch.float32 if math.prod(shape) > LARGE else torch.float64

    def features() -> torch.Tensor:
        """Made anew for each run, so that it is freed as soon as it has been read."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)

    direct = run_by_torch(exported, lambda: [features()], dtype)
    values = head.evaluate(features(), outputs_only=True)
    for name, sources in zip(OUTPUT_NAMES, reading.sources, strict=True):
        ours = torch.cat([values[x].flatten(1, 2) for x in head.outputs[name].values], dim=1)
        theirs = torch.cat([channels_last(direct[leaf], axis).flatten(1, -2) for leaf, axis in sources], 1).to(dtype)
        if fault := _fault(name, ours, theirs):
            raise InputError(fault)
