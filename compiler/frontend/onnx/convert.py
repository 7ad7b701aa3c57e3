"""From an ONNX file to a float graph, by way of torch's ops. The result is checked against ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from onnx import TensorProto

from hcompile.compiler.frontend.exported.calls import MAX_ELEMENTS, Exported, Listing, Placeholder
from hcompile.compiler.frontend.exported.convert import Network, convert_network
from hcompile.compiler.frontend.onnx.file import OnnxFile
from hcompile.compiler.frontend.onnx.recording import record
from hcompile.errors import InputError, prefixed

TOLERANCE, HALF_TOLERANCE = 1e-3, 2e-2  # of the mean difference as a share of the mean size, in float32 and float16
LEAST_TOLERANCE = 1e-6  # ONNX Runtime's sigmoid is no closer than this near 0


def convert_onnx(file: OnnxFile, shapes: Mapping[Any, Sequence[int]] | None = None) -> Network:
    """`shapes` has one image's, by an input's name or position, for the axes that the file leaves open."""
    with prefixed(file.path):
        placeholders, inputs = [], {}
        for name, shape in _shapes(file, shapes or {}):
            placeholders.append(Placeholder(name, shape, dtype := file.inputs[name].dtype))
            inputs[name] = torch.empty(shape, dtype=torch.uint8 if dtype == "uint8" else torch.float32, device="meta")
        recorder, results = record(file.model, inputs, list(file.outputs))
        returned = [([name], recorder.name_of(x)) for name, x in zip(file.outputs, results, strict=True)]
        graph, specs = convert_network(Exported(Listing(placeholders, recorder.calls, returned), recorder.constants))
        declared = file.inputs | file.outputs
        for name, spec in specs.items():
            tensor = declared[spec.name]
            specs[name] = spec._replace(dtype=tensor.dtype, batch=(tensor.shape or [spec.batch])[0] or spec.batch)
        return _checked(file, Network(graph, specs))


def _shapes(file: OnnxFile, given: Mapping[Any, Sequence[int]]) -> list[tuple[str, list[Any]]]:
    shapes = []
    for position, (name, tensor) in enumerate(file.inputs.items()):
        found = given.get(name, given.get(position))
        declared = tensor.shape or [None] * len(found or ())
        fixed = [size if isinstance(size, int) else None for size in declared]
        if found is None and (not fixed or None in fixed[1:]):
            raise InputError(f"the shape of its input {name} is open, {declared}; give --calib, an array that has it")
        sides = fixed[1:] if found is None else list(found[1:])
        if len(sides) + 1 != len(fixed) or any(a not in (None, b) for a, b in zip(fixed[1:], sides, strict=True)):
            raise InputError(f"its input {name} has the shape {declared}, but the data has {['N', *sides]}")
        shapes.append((name, shape := [fixed[0] or 1, *sides]))
        if np.prod(shape, dtype=float) > MAX_ELEMENTS:
            raise InputError(f"its input {name}, {shape}, is too large; the limit is {MAX_ELEMENTS:,} elements")
    return shapes


def _checked(file: OnnxFile, network: Network) -> Network:
    """Its outputs take ONNX Runtime's types, since a file need not declare those."""
    graph, specs = network.graph, dict(network.specs)
    is_half = any(each.data_type == TensorProto.FLOAT16 for each in file.model.graph.initializer)
    is_half |= any(spec.dtype == "float16" for spec in specs.values())
    random, inputs = np.random.default_rng(0), {}
    for op in graph.inputs.values():
        spec = specs[op.name]
        inputs[op] = (random.random(spec.shape) * (256 if spec.dtype == "uint8" else 1)).astype(spec.dtype)
    ours = graph([specs[op.name].to_maps(x, op.grid) for op, x in inputs.items()])
    for name, rows, theirs in zip(graph.outputs, ours, file(*inputs.values()), strict=True):
        spec = specs[name] = specs[name]._replace(dtype=cast(Any, theirs.dtype.name))
        if theirs.dtype.kind != "f":
            raise InputError(f"its output {spec.name} is {theirs.dtype}, not floats; leave it out with --outputs")
        if not np.isfinite(theirs).all():
            raise InputError(f"its output {spec.name} is not finite on an ordinary input")
        found = spec.from_rows(rows)
        allowed = (HALF_TOLERANCE if is_half else TOLERANCE) * np.abs(theirs, dtype=float).mean() + LEAST_TOLERANCE
        if found.shape != theirs.shape or not np.abs(found - theirs, dtype=float).mean() <= allowed:
            raise InputError(f"hcompile cannot follow how it computes {spec.name}: ONNX Runtime's result differs")
    return Network(graph, specs)
