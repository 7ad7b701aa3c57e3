"""Which axes of a network's inputs and outputs hold locations, and which hold channels."""

import math
import re
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import numpy as np
from msgspec.structs import replace

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.calls import Listing, Placeholder, Unsupported
from hcompile.compiler.frontend.exported.index_tensor import IndexTensor, Tracker, varies
from hcompile.compiler.ir.floatgraph import FloatInput
from hcompile.compiler.ir.host import TensorSpec
from hcompile.errors import InputError

MOST_COLOURS, LONGEST_NAME = 4, 48
READS_SECOND_AXIS = r"conv.*|.*(batch|group|instance)_norm.*|.*pool2d.*|.*upsample.*2d.*"
READS_LAST_AXIS = r"linear|.*layer_norm|rms_norm"


def identifiers(texts: Sequence[str]) -> list[str]:
    """A distinct name for each, which is safe in generated code."""
    names: list[str] = []
    for text in texts:
        name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:LONGEST_NAME]
        name = name if name[:1].isalpha() else f"tensor_{name}"
        names.append(next(x for x in (name, *(f"{name}_{k}" for k in range(len(texts)))) if x not in names))
    return names


def with_shapes(listing: Listing, shapes: Sequence[Sequence[int]] | None) -> Listing:
    if shapes is None:
        return listing
    if len(shapes) != len(listing.inputs):
        raise InputError(f"it takes {len(listing.inputs)} inputs, not {len(shapes)}")
    inputs = []
    for given, shape in zip(listing.inputs, shapes, strict=True):
        own, wanted = given.shape[1:], list(shape[1:])
        if len(own) != len(wanted) or any(a not in (None, b) for a, b in zip(own, wanted, strict=True)):
            raise InputError(f"its input {given.name} was exported as {_sizes(own)} an image, not {wanted}")
        inputs.append(replace(given, shape=[given.shape[0], *wanted]))
    return replace(listing, inputs=inputs)


def _sizes(shape: Sequence[int | None]) -> str:
    return f"[{', '.join(str(size or 'any') for size in shape)}]"


def read_inputs(listing: Listing, names: Sequence[str]) -> tuple[int, dict[FloatInput, TensorSpec]]:
    """How many images it was recorded for, and each input."""
    inputs, counts = {}, set()
    for given, name in zip(listing.inputs, names, strict=False):
        if len(given.shape) < 2 or not all(given.shape[1:]):
            raise InputError(
                f"its input {given.name} has the shape {_sizes(given.shape)}; "
                "it needs an axis for images, and fixed sizes for one or more others"
            )
        is_batched, channels_first = _layout(listing, given)
        shape = [size or 1 for size in given.shape]
        counts.add(shape[0] if is_batched else 1)
        sizes = shape[1:] if is_batched else shape
        sides = min(len(sizes) - 1, 2)
        grid = [1, 1, *(sizes[len(sizes) - sides :] if channels_first else sizes[:sides])][-2:]
        op = FloatInput((), name, (grid[0], grid[1]), math.prod(sizes) // math.prod(grid), given.dtype == "uint8")
        one = (1, *sizes) if is_batched else tuple(sizes)
        inputs[op] = TensorSpec(given.name, one, channels_first, given.dtype, given.shape[0] or "images")
    if len(counts) > 1:
        raise InputError(f"its inputs differ in their first axis, which must count images: {sorted(counts)}")
    return counts.pop(), inputs


def _layout(listing: Listing, given: Placeholder) -> tuple[bool, bool]:
    """Whether it has an axis for images, and whether its channels come first. The first layer that reads it tells."""
    rank, name = len(given.shape), given.name
    axes: list[int | None] = list(range(rank))  # which of the input's each one is
    channel = None
    for call in listing.calls:
        if name not in call.reads:
            continue
        op, arguments = call.name, list(call.arguments.values())
        try:
            if op == "permute":
                axes = [axes[axis] for axis in arguments[1]]
            elif op == "transpose":
                axes[arguments[1]], axes[arguments[2]] = axes[arguments[2]], axes[arguments[1]]
            elif op == "movedim":
                source, target = np.ravel(arguments[1:3])
                axes.insert(target % len(axes), axes.pop(source))
            elif op == "unsqueeze":
                axes.insert(arguments[1] % (len(axes) + 1), None)
            elif re.fullmatch(f"{READS_SECOND_AXIS}|{READS_LAST_AXIS}", op):
                channel = axes[-1 if re.fullmatch(READS_LAST_AXIS, op) else 1]
                break
            elif re.search("view|reshape|flatten|squeeze|select$|unbind|mean|sum|unfold", op):
                break
        except (LookupError, TypeError, ValueError):  # the rules will name the fault
            break
        name = name if op.startswith("sym_") else call.results[0] or name
    is_batched = axes[0] is not None or given.shape[0] in (None, 1)
    if channel is not None:
        return is_batched, channel < rank - 1
    return is_batched, rank > 3 and not (given.shape[-1] or 0) <= MOST_COLOURS < (given.shape[1] or 0)


def read_output(graph: Tracker, x: Any, name: str) -> tuple[list[ir.Value], TensorSpec]:
    """The values whose locations, in turn, make up a returned tensor."""
    if not isinstance(x, IndexTensor):
        raise Unsupported("it does not depend on the input, which is unsupported")
    shape = tuple(x.shape) or (1,)
    if shape[0] % graph.images or not math.prod(shape):
        raise Unsupported(f"it has the shape {list(shape)}, and needs images along its first axis")
    shape = (shape[0] // graph.images, *shape[1:])
    graph.label = name
    channels_first, count = _channels(x.map(lambda part: part.reshape(graph.images, *shape)[0]))
    spec = TensorSpec(name, shape, channels_first)
    split = (graph.images, count, -1) if channels_first else (graph.images, -1, count)
    tokens = x.map(lambda part: part.reshape(split).mT if channels_first else part.reshape(split))
    sides = shape[-2:] if channels_first else shape[1:3]
    if len(shape) > 3 and min(sides) > 1 and math.prod(sides) == tokens.shape[1]:
        maps = tokens.map(lambda part: part.mT.unflatten(2, sides))
        if not {2, 3} & {*maps.channel_axes}:
            return [graph.from_maps(maps)], spec
    groups = graph.gather([tokens.map(lambda part: part[0])])
    if not np.array_equal(np.concatenate([group.vectors for group in groups]), np.arange(tokens.shape[1])):
        return [graph.from_tokens(tokens)], spec
    parts = (tokens.map(methodcaller("narrow", 1, group.vectors[0], len(group.vectors))) for group in groups)
    return list(map(graph.from_tokens, parts)), spec


def _channels(x: IndexTensor) -> tuple[bool, int]:
    """Whether one image's channels come first, and how many there are: as many as share a location."""
    places = x.place.flatten().numpy()
    last, is_start = len(places), np.append(False, places[1:] != places[:-1])
    # The greatest common divisor of the starts. A list of them all would take eight times the memory.
    while (inside := is_start.reshape(-1, last)[:, 1:].any(axis=0)).any():
        last = math.gcd(last, int(inside.argmax()) + 1)
    axes = range(len(x.shape))
    first = math.prod(x.shape[: next((axis for axis in axes if varies(x.place, axis)), len(x.shape))])
    if first == last == 1:  # one channel, or channels from different places, as after space to depth
        is_maps = len(x.shape) > 3 and x.shape[-1] > 1
        return is_maps, x.shape[1] if is_maps else x.shape[-1] if len(x.shape) > 2 and x.shape[1] > 1 else 1
    return (False, last) if first == 1 or (x.shape[-1] > 1 and last % x.shape[-1] == 0) else (True, first)
