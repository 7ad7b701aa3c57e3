"""How every head fits a Loihi 2 chip, what it does on real features, and what binary spikes cost."""

import tempfile
from functools import cache

import common

from hcompile.targets.lava import Options
from hcompile.targets.lava.activity import measure
from hcompile.targets.lava.building import read_network
from hcompile.targets.lava.cost import count_cost
from hcompile.targets.lava.loihi import lay_out

IMAGES = 2
ACTIVE_HEADS = ("small/prototype", "small/cofiber_linear", "small/box32", "small/box32_pruned", "base/box32")
BINARY_HEADS = ("small/prototype", "small/cofiber_linear", "small/linear")


def millions(count):
    return f"{count / 1e6:,.2f}" if count >= 1e5 else f"{count / 1e6:.2g}"


def fit_table(compiled, _):
    rows = [["head", "calibrated", "steps", "latency", "neurons, M", "synapses, M", "cores", "widest neuron, bits"]]
    for head in common.HEADS:
        for calibrated in (True, False):
            network = compiled(head, calibrated)[1]
            layout, bits = lay_out(network), max(layer.bits for layer in network.layers)
            sizes = (layout.steps, layout.latency, millions(layout.neurons), millions(layout.synapses), layout.cores)
            rows.append([f"`{head}`", "yes" if calibrated else "no", *sizes, bits])
    return rows, "Default options. Counted, not run."


def activity_table(compiled, arguments):
    rows = [["head", "spikes, M", "ACs, M", "MACs, M", "sparsity", "mJ, estimated"]]
    for head in ACTIVE_HEADS:
        seen = measure(compiled(head, True)[1], common.features(arguments, head, "val")[:IMAGES])
        counts = map(millions, (seen.spikes, seen.accumulates, seen.multiply_accumulates))
        rows.append([f"`{head}`", *counts, f"{seen.activation_sparsity:.0%}", f"{seen.joules * 1e3:.3g}"])
    return rows, f"Calibrated heads with graded spikes, simulated; means over the first {IMAGES} validation images."


def binary_table(compiled, _):
    rows = [["head", "steps", "latency", "cores", "chips", "synapses that stay graded", "cores with none graded"]]
    for head in BINARY_HEADS:
        cost = count_cost(compiled(head, True)[0], Options(spikes="binary"))
        layout, graded = cost.emitted, sum(link.synapses for link in cost.graded_links)
        sizes = (f"{count:,}" for count in (layout.steps, layout.latency, layout.cores, layout.chips))
        rows.append([f"`{head}`", *sizes, f"{graded / layout.synapses:.2%}", f"{(cost.all_binary or layout).cores:,}"])
    return rows, "Calibrated heads with `--spikes binary`. Counted, not run."


TABLES = {"fit": fit_table, "activity": activity_table, "binary": binary_table}


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    arguments = parser.parse_args()

    @cache
    def compiled(head, calibrated):
        with tempfile.TemporaryDirectory() as scratch:
            artifact = common.compile_head(arguments, head, "lava", scratch, calibrated)
            return artifact.program.graph, read_network(artifact.folder)

    for name in arguments.tables:
        common.publish(arguments, "results/lava.md", name, *TABLES[name](compiled, arguments))


if __name__ == "__main__":
    main()
