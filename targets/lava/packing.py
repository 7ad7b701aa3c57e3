"""Packs a netlist into few Lava processes, since the simulator spends an operating-system process on each.

Layers of one kind share a population. Synapses between two populations share a connection, with 8-bit weights.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from hcompile.compiler import ir
from hcompile.targets.lava.bundle.streams import FORMAT_VERSION
from hcompile.targets.lava.mapping import Mapper, choose_steps
from hcompile.targets.lava.netlist import Drive, Layer, Synapses

DIGIT_BITS = 7
WIDE = 200  # channels. Wide layers keep to their own populations, or every small connection would carry them.


def pack(graph: ir.Graph, steps: int | None = None) -> dict[str, np.ndarray]:
    """The arrays of network.npz. `layout` holds JSON that names the others."""
    mapper = Mapper(graph, steps or choose_steps(graph))
    arrays: dict[tuple[Any, ...], tuple[str, np.ndarray]] = {}

    def store(array: np.ndarray) -> str:
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        return arrays.setdefault((array.dtype, array.shape, array.tobytes()), (f"array{len(arrays)}", array))[0]

    def store_matrix(matrix: sparse.csr_array) -> dict[str, Any]:
        entries = sparse.csr_array(matrix).sorted_indices().tocoo()
        return {"shape": entries.shape, "entries": store(np.stack([entries.row, entries.col, entries.data]))}

    populations: dict[str, dict[str, Any]] = {}
    starts: dict[Layer, int] = {}
    for layer in mapper.netlist.layers:
        population = populations.setdefault(_population(layer), {"kind": layer.kind, "size": 0, "inputs": []})
        starts[layer] = population["size"]
        population["size"] += layer.size
        place = {"start": starts[layer], "cells": layer.cells}
        if layer.pattern is not None:
            population["inputs"].append({**place, "values": store(np.roll(layer.pattern, layer.latency, axis=0))})
        population["inputs"] += [{**place, "values": store(drive.bias)} for drive in layer.drives if drive.bias.any()]

    connections: dict[tuple[str, str, int, int, str], list[dict[str, Any]]] = {}
    for layer in mapper.netlist.layers:
        for port, drive in enumerate(layer.drives):
            for synapses in drive.synapses:
                for exponent, sign, cells, channels in _eight_bit_parts(synapses, _could_wrap(drive)):
                    block = {"row": starts[layer], "column": starts[synapses.source]}
                    block |= {"cells": store_matrix(cells), "channels": store_matrix(channels)}  # type: ignore[dict-item]
                    key = (_population(synapses.source), _population(layer), port, exponent, sign)
                    connections.setdefault(key, []).append(block)

    form = graph.input_format
    layout = {
        "format_version": FORMAT_VERSION,
        "steps": mapper.netlist.steps,
        "latency": mapper.latency,
        "grid": graph.features.grid,
        "input": [*map(store, form[:-1]), form.max_exponent],
        "band_grids": [mapper.ranges[band.outputs[0].value].grid for band in graph.bands],
        "output_scales": [[store(scale) for scale in scales] for scales in graph.output_scales()],
        "probes": [
            {"value": value, "population": _population(layer), "start": starts[layer], "latency": layer.latency}
            | {"grid": mapper.ranges[value].grid, "channels": layer.channels, "added": added}
            for value, (layer, added) in mapper.holders.items()
            if mapper.ranges[value].grid
        ],
        "populations": populations,
        "connections": [
            dict(zip(("source", "target", "port", "exponent", "sign", "blocks"), (*key, blocks), strict=True))
            for key, blocks in connections.items()
        ],
    }
    return {"layout": np.array(json.dumps(layout).encode()), **dict(arrays.values())}


def _population(layer: Layer) -> str:
    wide = layer.kind != "gate" and layer.channels >= WIDE * (2 if layer.kind == "relu" else 1)  # a clip has two
    return layer.name or (f"wide_{layer.kind}" if wide else layer.kind)


def _could_wrap(drive: Drive) -> bool:
    """Mixed-sign weights are stored doubled, so their sums wrap from 2^30."""
    reach = sum(
        float(abs(each.across_cells).sum(axis=1).max()) * abs(each.across_channels).sum(axis=1) * each.source.magnitude
        for each in drive.synapses
    )
    return bool(np.max(reach) >= ir.SUM_LIMIT)


def _eight_bit_parts(
    synapses: Synapses, by_sign: bool
) -> Iterator[tuple[int, str, sparse.csr_array, sparse.csr_array]]:
    """The synapses as a sum of parts: an exponent, Lava's sign mode, and two factors whose product is within 127."""
    cells, channels = synapses.across_cells, synapses.across_channels
    if synapses.shift:
        yield -synapses.shift, "EXCITATORY", cells, channels
        return
    weights_in_cells = bool((cells.data != 1).any())  # the other factor is then all ones
    weights = cells if weights_in_cells else channels
    for exponent in range(0, int(np.abs(weights.data).max(initial=0)).bit_length(), DIGIT_BITS):
        digits = np.sign(weights.data) * ((np.abs(weights.data) >> exponent) % 2**DIGIT_BITS)
        split = {"EXCITATORY": digits.clip(0), "INHIBITORY": digits.clip(None, 0)}
        for sign, values in (split if by_sign and not exponent else {"MIXED": digits}).items():
            part = sparse.csr_array((values, weights.indices, weights.indptr), weights.shape, copy=True)
            part.eliminate_zeros()
            if part.nnz:
                yield (exponent, sign, part, channels) if weights_in_cells else (exponent, sign, cells, part)
