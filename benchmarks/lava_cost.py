"""Loihi 2 layouts and activity of every head, what binary spikes cost, and which code sends the fewest."""

import tempfile
from pathlib import Path

import common

import hcompile
from hcompile.targets.lava import Options, codes
from hcompile.targets.lava.activity import measure
from hcompile.targets.lava.binary import BinaryMapper
from hcompile.targets.lava.building import build_network
from hcompile.targets.lava.cost import count_cost
from hcompile.targets.lava.loihi import lay_out

IMAGES = 4
BINARY_HEADS = ("small/prototype", "small/cofiber_linear", "small/linear", "small/box32")
CODES = {
    "sign and magnitude": codes.SIGN_MAGNITUDE,
    "non-adjacent form": codes.NON_ADJACENT,
    "radix 4": codes.RADIX_4,
    "radix 8": codes.RADIX_8,
}


def millions(count):
    return f"{count / 1e6:,.2f}" if count >= 1e5 else f"{count / 1e6:.2g}"


def fit_row(head, cost):
    copied, streamed, chosen = cost.layouts[0], cost.layouts[-1], cost.chosen
    one_chip = (
        [chosen.steps, millions(chosen.neurons), millions(chosen.synapses), chosen.cores] if chosen else ["-"] * 4
    )
    return [f"`{head}`", f"{copied.cores:,}", f"{streamed.cores:,}", *one_chip, len(cost.too_wide)]


def activity_row(head, cost):
    seen, layout = cost.activity, cost.emitted
    counts = map(millions, (seen.spikes, seen.accumulates, seen.multiply_accumulates))
    shares = (f"{seen.activation_sparsity:.0%}", f"{cost.estimated_joules * 1e3:.3g}")
    return [f"`{head}`", cost.spikes, layout.steps, layout.latency, *counts, *shares]


def binary_row(head, cost):
    def size(layout):
        return f"{millions(layout.neurons)}, {millions(layout.synapses)}, {layout.latency}"

    graded = sum(link.synapses for link in cost.graded_links) / cost.emitted.synapses
    whole = size(cost.all_binary) if cost.all_binary else "the same"
    return [
        f"`{head}`",
        size(cost.emitted),
        f"{cost.layouts[-1].cores:,}",
        len(cost.graded_links),
        f"{graded:.2%}",
        whole,
    ]


def code_rows(graph, features):
    """Each code at the input, with the default inside; then each inside, with the default at the input."""
    strips = build_network(graph, "binary").strips
    rows = [["input", "inside", "input spikes, M", "all spikes, M", "synapses, M", "latency"]]
    pairs = [(name, "radix 4") for name in CODES] + [("non-adjacent form", name) for name in CODES]
    for first, inner in dict.fromkeys(pairs):
        network = BinaryMapper(graph, strips, CODES[first], CODES[inner]).run()
        seen = measure(network, features)
        rows.append(
            [first, inner, *map(millions, (seen.input_spikes, seen.spikes, lay_out(network).synapses)), network.latency]
        )
    integers = graph.input_format.quantize(features)[0] - graph.input.low
    ones = sum(int((integers >> bit & 1).sum()) for bit in range(int(integers.max()).bit_length()))
    return [*rows, ["plain bit planes", "", millions(ones / len(features)), "", "", ""]]


def main():
    arguments = common.make_parser(__doc__).parse_args()
    fit = [["head", "cores, copied", "cores, one copy", "steps on one chip", "neurons, M", "synapses, M", "cores"]]
    fit[0].append("values past 24 bits")
    activity = [["head", "spikes", "steps", "latency", "spikes, M", "ACs, M", "MACs, M", "sparsity", "mJ, estimated"]]
    binary = [["head", "M neurons, M synapses, latency", "cores, one copy", "graded links", "their synapses"]]
    binary[0].append("with those binary too")
    note = f"Calibrated heads, simulated on the first {IMAGES} validation images."
    for head in common.HEADS:
        with tempfile.TemporaryDirectory() as scratch:
            calib = common.features(arguments, head, "calib")
            model, folder = common.checkpoint(arguments, head), Path(scratch, "head")
            graph = hcompile.compile_head(model, "lava", folder, calib=calib, activation="gelu").program.graph
        features = common.features(arguments, head, "val")[:IMAGES]
        cost = count_cost(graph, Options(), features)
        fit.append(fit_row(head, cost))
        activity.append(activity_row(head, cost))
        if head in BINARY_HEADS:
            cost = count_cost(graph, Options(spikes="binary"), features)
            activity.append(activity_row(head, cost))
            binary.append(binary_row(head, cost))
        if head == "small/cofiber_linear":
            common.publish(arguments, "lava.md", "codes", code_rows(graph, features), f"`{head}`, an image. {note}")
    common.publish(arguments, "loihi.md", "fit", fit, "Calibrated heads with graded spikes; counted, not run.")
    common.publish(arguments, "loihi.md", "activity", activity, note)
    common.publish(
        arguments, "lava.md", "binary", binary, "Calibrated heads, in the layout that is emitted by default."
    )


if __name__ == "__main__":
    main()
