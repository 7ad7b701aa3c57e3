"""What a head costs as a spiking network, whether it fits Loihi 2, and both in words."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Images
from hcompile.compiler.ir.ranges import prove
from hcompile.targets.lava import Options
from hcompile.targets.lava.activity import JOULES_AN_OPERATION, JOULES_AN_UPDATE, Activity, measure
from hcompile.targets.lava.binary import BinaryMapper
from hcompile.targets.lava.building import GradedLink, build_network, fit_network, graded_links, read_network
from hcompile.targets.lava.bundle.network import Network
from hcompile.targets.lava.loihi import Layout, lay_out
from hcompile.targets.lava.widths import CONNECTION_BITS, NEURON_BITS, NEURON_LIMIT, name_layers
from hcompile.terminal import format_table

MOST_LISTED_STEPS = 4096  # a step for each pixel takes minutes to lay out, and suits no network


@dataclass(frozen=True)
class Cost:
    """Counted from the network and simulated; no chip has run it. `str` gives the report that the command prints."""

    spikes: str
    chips: int  # that it has to fit
    emitted: Layout  # the folder's, or what `--target lava` writes with these settings
    layouts: list[Layout]  # from copying to streaming
    objections: list[str]  # why `emitted` does not fit
    bits: int  # of the widest neuron
    graded_links: list[GradedLink]  # of a binary network
    all_binary: Layout | None  # `emitted` with those links made binary too
    activity: Activity | None  # of `emitted`
    labels: tuple[str, ...]  # of the graph's values

    @property
    def chosen(self) -> Layout | None:
        """The layout that has room with the fewest time steps."""
        return next((each for each in self.layouts if not each.violation(self.chips)), None)

    @property
    def fits(self) -> bool:
        return not self.objections

    @property
    def estimated_joules(self) -> float | None:
        return self.activity.joules if self.activity else None

    def __str__(self) -> str:
        rows = [["layout", "steps an image", "latency", "copies", "neurons", "synapses", "MiB", "cores", "chips"]]
        rows += [_row(each, self.emitted) for each in self.layouts]
        parts = [f"With {self.spikes} spikes, counted against Loihi 2's published limits; no chip ran it."]
        parts += [format_table(rows), self._verdict()]
        parts += [self._links()] if self.spikes == "binary" else []
        return "\n\n".join([*parts, self._activity()])

    def _verdict(self) -> str:
        room, emitted = f"{self.chips} chip{'s' * (self.chips > 1)}", self.emitted
        if self.fits:
            lines = [f"As emitted, it fits {room}, on {emitted.cores:,} cores."]
        else:
            lines = [f"As emitted, it does not fit {room}:", *(f"- {each}" for each in self.objections)]
        if self.chosen and self.chosen.steps < emitted.steps:
            lines.append(f"The quickest layout with room is --time-steps {self.chosen.steps}.")
        lines.append(f"At each step the host sends {emitted.from_host:,} numbers, and gets {emitted.to_host:,}.")
        lines.append(f"The widest neuron needs {self.bits} bits, and Lava declares {NEURON_BITS} bits for one.")
        if self.bits > CONNECTION_BITS:
            lines.append(f"Its connections are not held to the {CONNECTION_BITS} bits that Lava declares for theirs.")
        return "\n".join(lines)

    def _links(self) -> str:
        if not self.all_binary:
            return "Every connection carries one-bit spikes."
        counts: Counter[str] = Counter()
        for link in self.graded_links:
            counts[" -> ".join(dict.fromkeys(self.labels[value] for value in link[:2]))] += link.synapses
        rows, share = [[name, f"{count:,}"] for name, count in counts.items()], counts.total() / self.emitted.synapses
        whole = self.all_binary
        return (
            f"{format_table([['links that stay graded, around wide products', 'synapses'], *rows])}\n"
            f"They are {share:.2%} of the synapses. Made binary too, the emitted layout would have {whole.neurons:,} "
            f"neurons, {whole.synapses:,} synapses and a latency of {whole.latency} steps."
        )

    def _activity(self) -> str:
        if not (seen := self.activity):
            return "Give --features to count spikes and synaptic operations."
        rows = [
            [f"emitted layout, simulated on {seen.images} images", "an image"],
            ["time steps", f"{self.emitted.steps:,}"],
            ["spikes", f"{seen.spikes:,.0f}"],
            ["  of them from the host", f"{seen.input_spikes:,.0f}"],
            ["effective accumulates", f"{seen.accumulates:,.0f}"],
            ["effective multiply-accumulates", f"{seen.multiply_accumulates:,.0f}"],
            ["neuron updates", f"{seen.neuron_updates:,}"],
            ["activation sparsity", f"{seen.activation_sparsity:.1%}"],
            ["energy, a rough estimate", f"{seen.joules * 1e3:.3g} mJ"],
        ]
        return (
            f"{format_table(rows)}\nThe estimate takes the first Loihi's {JOULES_AN_OPERATION * 1e12:g} pJ an "
            f"operation and {JOULES_AN_UPDATE * 1e12:g} pJ an update (Davies et al. 2018, as in KerasSpiking)."
        )


def count_cost(
    graph: ir.Graph, options: Options, features: Images | None = None, chips: int = 1, folder: Path | None = None
) -> Cost:
    """`folder` holds the graph's network, as it was emitted with these options."""
    network, best = fit_network(graph, options.spikes, chips)
    if folder:
        network = read_network(folder)
    elif options.time_steps or chips > 1:
        network = build_network(graph, options.spikes, options.time_steps)
    emitted = lay_out(network, chips)
    layouts = {best.steps: best, emitted.steps: emitted}
    usual = {1, graph.input.grid[0], math.prod(graph.input.grid)}
    for steps in {each for each in usual if each <= MOST_LISTED_STEPS} - set(layouts):
        layouts[steps] = lay_out(build_network(graph, options.spikes, steps), chips)
    links = graded_links(network) if options.spikes == "binary" else []
    return Cost(
        spikes=options.spikes,
        chips=chips,
        emitted=emitted,
        layouts=[layouts[steps] for steps in sorted(layouts)],
        objections=find_violations(graph, options, network, emitted, best, chips),
        bits=max(layer.bits for layer in network.layers),
        graded_links=links,
        all_binary=lay_out(BinaryMapper(graph, network.strips, widest_product=64).run()) if links else None,
        activity=None if features is None else measure(network, features),
        labels=graph.labels,
    )


def find_violations(
    graph: ir.Graph, options: Options, network: Network, emitted: Layout, best: Layout, chips: int
) -> list[str]:
    """Each with what it would take. `best` is the layout that the search for a fit ends with."""
    reasons, binary = [], options.spikes == "binary"
    if reason := emitted.violation(chips):
        if not best.violation(chips):
            remedy = f"--time-steps {best.steps} has room"
        else:
            smaller = f"; --time-steps {best.steps} takes {best.chips:,} chips" * (best.chips < emitted.chips)
            remedy = f"no number of steps has room{smaller}; "
            remedy += (
                "--spikes graded takes far less" if binary else "it needs a smaller grid, or a head with fewer weights"
            )
        reasons.append(f"{reason}; {remedy}")
    if wide := [layer for layer in network.layers if layer.bits > NEURON_BITS]:
        remedy = "; use --spikes graded" * binary
        if max(proven.reach for proven in prove(graph)) >= NEURON_LIMIT:
            remedy = f"; compile the checkpoint again, with --accumulator-bits {NEURON_BITS}"
            remedy += " and --calib" * bool(graph.format_of(0).max_exponent)  # without data, ranges may be too wide
        reasons.append(
            f"neurons {name_layers(graph, (layer.value for layer in wide))} need up to "
            f"{max(layer.bits for layer in wide)} bits, and Lava's have {NEURON_BITS} bits{remedy}"
        )
    return reasons


def _row(layout: Layout, emitted: Layout) -> list[str]:
    name = ("copy" if layout.steps == 1 else "stream") + (" (emitted)" if layout is emitted else "")
    counts = (layout.steps, layout.latency, layout.copies, layout.neurons, layout.synapses)
    at_least = "" if layout.partition else ">= "
    needs = (f"{at_least}{count:,}" for count in (layout.cores, layout.chips))
    return [name, *(f"{count:,}" for count in counts), f"{layout.bytes / 2**20:,.1f}", *needs]
