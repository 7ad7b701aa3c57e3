"""Seeded random valid threshold graphs, which use every op at widths from a few bits up to the limit."""

import contextlib
from dataclasses import replace

import numpy as np
from reference import finish_bands

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.host import TensorSpec
from hcompile.compiler.ir.ranges import InvalidGraph


def random_graph(seed, ops=24):
    random, graph = np.random.default_rng(seed), Builder()
    channels, grid = int(random.integers(1, 20)), tuple(int(side) for side in random.integers(1, 9, 2))
    steps = 2 ** int(random.choice([3, 8, 8, 8, 12, 16])) - 1
    scale = random.uniform(0.01, 0.1, channels).astype(np.float32)
    low = -random.integers(0, steps + 1, channels)
    if dynamic := random.random() < 0.25:
        scale, low, steps = np.full(channels, 2**-5, np.float32), np.full(channels, -(steps // 2)), steps - 1
    floor, ceiling = (np.float32(end * scale * (32 if dynamic else 1)) for end in (low, low + steps))
    graph.add(ir.Input((), "features", grid, scale, low, low + steps, floor, ceiling))
    if dynamic:
        graph.add(ir.Exponent((), 5))
    while len(graph.ops) < ops:
        with contextlib.suppress(InvalidGraph):
            _add_op(graph, random)

    bands = []
    for grid in list(dict.fromkeys(known.grid for known in graph.ranges if known.grid))[:3]:
        mixed = _mixed(graph, random, grid, 8)
        roles = [graph.select(mixed, part) for part in ([0, 1, 2], [3, 4, 5, 6], [7])]
        scales = [random.uniform(1e-4, 1e-2, count).astype(np.float32) for count in (3, 4, 1)]
        bands.append(tuple(map(ir.Part, roles, scales)))
    return finish_bands(graph, bands)


NETWORK_OPS = tuple(kind for kind in ir.OPS if kind not in ir.BASIC_OPS)


def random_network(seed, kinds=NETWORK_OPS, inputs=1, ops=30):
    """A graph with the ops of `kinds` too, whose inputs and outputs are held in every way that a spec allows."""
    random, graph, specs = np.random.default_rng(seed), Builder(), {}

    def specify(name, grid, channels, dtype="float32"):
        first = bool(random.integers(2))
        shape = (1, channels, *grid) if first else (1, *grid, channels)
        specs[name] = TensorSpec(f'{name} */ "%s.1', shape, first, dtype)

    for number in range(inputs):
        is_pixels, grid = random.random() < 0.4, tuple(int(side) for side in random.integers(3, 13, 2))
        channels = 3 if is_pixels else int(random.choice([1, 4, 6, 24, 72]))
        scale = np.float32(np.ones(channels) if is_pixels else random.uniform(0.01, 0.1, channels))
        low = -random.integers(0, 256, channels) * (not is_pixels)
        span = (np.float32(end * scale) for end in (low, low + 255))
        graph.add(ir.Input((), f"input{number}", grid, scale, low, low + 255, *span))
        specify(f"input{number}", grid, channels, "uint8" if is_pixels else "float32")
    while len(graph.ops) < ops:
        with contextlib.suppress(InvalidGraph):
            if random.random() < 0.3:
                _add_op(graph, random)
            else:
                _add_network_op(graph, random, kinds[random.integers(len(kinds))])
    outputs = {}
    for number, grid in enumerate(dict.fromkeys(known.grid for known in graph.ranges)):
        width = int(random.integers(1, 9))
        scale = random.uniform(1e-4, 1e-2, width).astype(np.float32)
        outputs[f"output{number}"] = [ir.Part(_mixed(graph, random, grid, width), scale)]
        specify(f"output{number}", grid, width)
    return replace(graph.finish(outputs), specs=specs)


def random_inputs(graph, seed):
    """Four images for each input of a `random_network`: two ordinary ones, and two at the ends of the range."""
    random, inputs = np.random.default_rng(seed), []
    for op in graph.inputs.values():
        spec, shares = graph.specs[op.name], random.random((4, *op.grid, len(op.scale)))
        shares[2:] = shares[2:].round()
        x = (op.floor + shares * (op.ceiling - op.floor)).astype(spec.dtype)
        inputs.append(np.ascontiguousarray(x.transpose(0, 3, 1, 2) if spec.channels_first else x))
    return inputs


def _add_network_op(graph, random, kind):
    def any_value():
        """Mostly in bytes, as between a network's layers."""
        x = len(graph.ops) - 1 if random.random() < 0.5 else int(random.integers(len(graph.ops)))
        bits, low = (8, int(random.choice([0, -128, -37]))) if random.random() < 0.8 else (12, -2048)
        return graph.requantize(x, max(graph.ranges[x].bits - bits - 1, 0), low, low + 2**bits - 1)

    def divisor(count):
        return int(random.choice([k for k in range(1, count + 1) if count % k == 0]))

    def pair(low, high):
        return tuple(int(each) for each in np.resize(random.integers(low, high, random.integers(1, 3)), 2))

    known = graph.ranges[x := any_value()]
    window = ir.Window(pair(1, 4), pair(1, 3), pair(1, 3), pair(0, 3), pair(0, 3))
    if random.random() < 0.5:
        side = int(random.choice([1, 3, 3, 5]))
        window = ir.Window((side, side), pair(1, 3), (1, 1), (side // 2,) * 2, (side // 2,) * 2)
    if kind is ir.Conv:
        groups = int(random.choice([1, known.channels, divisor(known.channels)]))
        rows, size = groups * int(random.choice([1, 1, 2] if groups > 1 else [3, 24])), random.choice([1, 63, 127, 900])
        weight = random.integers(-size, size + 1, (rows, window.size * known.channels // groups))
        graph.add(ir.Conv((x,), weight, random.integers(-9999, 9999, rows), window, groups))
    elif kind is ir.MaxPool:
        graph.add(ir.MaxPool((x,), window))
    elif kind is ir.ReduceMax:
        graph.add(ir.ReduceMax((x,), divisor(known.channels)))
    elif kind is ir.Constant:
        constant = graph.add(
            ir.Constant((), random.integers(-300, 300, (*known.grid, random.choice([1, known.channels]))))
        )
        graph.product(x, constant) if random.random() < 0.5 else graph.sum([(1, x), (2, constant)])
    elif kind is ir.Gather:
        grid = (1, known.locations + 1) if random.random() < 0.5 else pair(1, 7)
        graph.add(ir.Gather((x,), random.integers(-1, known.locations, grid)))
    elif known.channels <= 72:
        other, heads = any_value(), min(divisor(known.channels), 2 - known.channels % 2)
        keys = graph.select(other, random.integers(0, graph.ranges[other].channels, known.channels))
        scores = graph.add(ir.MatMul((x, keys), heads, "channels"))
        weights = graph.requantize(scores, max(graph.ranges[scores].bits - 11, 0), 0, 255)
        graph.add(ir.MatMul((weights, keys), heads, "locations"))


def _mixed(graph, random, grid, width):
    """Mixes every value on the grid, so that none is dead."""
    values = [value for value, known in enumerate(graph.ranges) if known.grid == grid]
    parts = [graph.requantize(value, max(0, graph.ranges[value].bits - 16)) for value in values]
    parts += [graph.requantize(value, 0, -200, 200) for value in values]
    joined = graph.concat(parts)
    mixed = graph.dense(joined, random.choice([-1, 1], (width, graph.ranges[joined].channels)))
    mixed = graph.requantize(mixed, 0, 1 - ir.OUTPUT_LIMIT, ir.OUTPUT_LIMIT - 1)
    return graph.select(mixed, range(width))


def _add_op(graph, random):
    x = len(graph.ops) - 1 if random.random() < 0.5 else int(random.integers(len(graph.ops)))
    known = graph.ranges[x]
    alike = [v for v, other in enumerate(graph.ranges) if other.grid in (known.grid, None)]
    partner = int(random.choice([v for v in alike if graph.ranges[v].channels in (1, known.channels)]))
    size = int(random.choice([1, 1, 63, 127, 3000]))
    low, high = known.bounds
    match random.choice(["dense", "resample", "average", "sum", "band", "threshold", "requantize", "product", "move"]):
        case "dense":
            rows = int(random.choice([1, 3, 17]))
            weight = random.integers(-size * random.integers(2), size + 1, (rows, known.channels))
            graph.add(ir.Dense((x,), weight, random.choice([0, 32767, 32768, -131040], rows)))
        case "resample" if known.grid:
            taps = []
            for side in known.grid:
                shape = (int(random.choice([side, random.integers(1, 9)])), int(random.integers(1, 4)))
                taps += [random.integers(0, side, shape), random.integers(-min(size, 20), min(size, 20) + 1, shape)]
            graph.add(ir.Resample((x,), *taps))
        case "average" if known.grid and min(known.grid) > 1:
            halving = random.random() < 0.5 or max(known.grid) > 6
            axes = [ir.pooling_taps(side) if halving else ir.bilinear_taps(side, 2 * side) for side in known.grid]
            taps = [part for index, weight in axes for part in (index, (weight * (2 if halving else 4)).astype(int))]
            graph.requantize(graph.add(ir.Resample((x,), *taps)), 2 if halving else 4)
        case "sum":
            terms = [x, partner][: random.integers(1, 3)]
            graph.sum([(random.integers(-size, size + 1, known.channels), v) for v in terms], random.integers(-99, 99))
        case "band":
            graph.requantize(graph.sum([(1, x), (-1, partner)]), 0, -128, int(random.choice([127, 20])))
        case "threshold":
            spread = np.concatenate([random.integers(low - 1, high + 2, 12), random.integers(-3, 4, 3)])
            thresholds = np.unique(spread)
            graph.add(
                ir.Threshold(
                    (x,), int(random.integers(-9, 9)), thresholds, random.integers(-size, size + 1, len(thresholds))
                )
            )
        case "requantize":
            shift = int(random.integers(0, known.bits))
            graph.requantize(x, shift, *np.sort(random.integers((low >> shift) - 2, (high >> shift) + 3, 2)))
        case "product":
            graph.product(x, partner)
        case "move":
            joined = graph.concat([x, int(random.choice([v for v in alike if graph.ranges[v].grid == known.grid]))])
            graph.select(joined, random.integers(0, graph.ranges[joined].channels, random.integers(1, 9)))
