"""The widths that Lava's processes declare. Its simulator does not enforce them."""

from collections.abc import Iterable

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import prove

CONNECTION_BITS, NEURON_BITS = 16, 24
NEURON_LIMIT = 2 ** (NEURON_BITS - 1)
LAYERS_NAMED = 4


def facts(graph: ir.Graph) -> dict[str, str]:
    bits = [proven.bits for proven in prove(graph)]
    sums = [x for x, op in enumerate(graph.ops) if isinstance(op, ir.WEIGHTED_SUMS) and bits[x] > CONNECTION_BITS]
    values = [x for x, own in enumerate(bits) if own > NEURON_BITS]
    return {
        f"sums past Lava's {CONNECTION_BITS} bits": name_layers(graph, sums),
        f"values past Lava's {NEURON_BITS} bits": name_layers(graph, values),
    }


def name_layers(graph: ir.Graph, values: Iterable[ir.Value]) -> str:
    layers = list(dict.fromkeys(graph.labels[value] for value in values))
    rest = f" and {len(layers) - LAYERS_NAMED} more layers" * (len(layers) > LAYERS_NAMED)
    return f"in {', '.join(layers[:LAYERS_NAMED])}{rest}" if layers else "none"
