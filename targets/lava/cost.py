"""What a head costs as a spiking network, whether it fits Loihi 2, and both in words."""

from dataclasses import dataclass
from functools import cache

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Images
from hcompile.compiler.ir.ranges import prove
from hcompile.targets.lava import Options, loihi
from hcompile.targets.lava.activity import Activity, measure
from hcompile.targets.lava.binary import BinaryMapper
from hcompile.targets.lava.building import GradedLink, build_network, graded_links
from hcompile.targets.lava.bundle.network import Network
from hcompile.targets.lava.loihi import Layout, lay_out
from hcompile.targets.lava.widths import NEURON_BITS
from hcompile.terminal import format_table


@dataclass(frozen=True)
class Cost:
    """Counted from the network and simulated; no chip has run it. `str` gives the report that the command prints."""

    spikes: str
    chips: int  # that it has to fit
    emitted: Layout  # what `--target lava` writes with these settings
    layouts: list[Layout]  # from copying to streaming
    too_wide: list[ir.Value]
    graded_links: list[GradedLink]  # of a binary network
    all_binary: Layout | None  # `emitted` with those links made binary too
    activity: Activity | None  # of `emitted`
    names: list[str]  # of the graph's values

    @property
    def chosen(self) -> Layout | None:
        """The layout that has room with the fewest time steps."""
        return next((each for each in self.layouts if not each.objection(self.chips)), None)

    @property
    def objections(self) -> list[str]:
        reasons = []
        if not self.chosen:
            smallest = min(self.layouts, key=lambda each: each.cores)
            reasons.append(f"in its smallest layout, of {smallest.steps:,} steps, {smallest.objection(self.chips)}")
        if self.too_wide:
            values, bits = " ".join(f"%{value}" for value in self.too_wide), NEURON_BITS
            remedy = f"compile the checkpoint with --calib and --accumulator-bits {bits}"
            reasons.append(f"{values} can pass the {bits} bits of Lava's neurons; {remedy}")
        return reasons

    @property
    def fits(self) -> bool:
        return not self.objections

    @property
    def estimated_joules(self) -> float | None:
        return loihi.estimate_joules(self.activity) if self.activity else None

    def __str__(self) -> str:
        rows = [["layout", "steps an image", "latency", "copies", "neurons", "synapses", "MiB", "cores", "chips"]]
        rows += [_row(each, self.emitted) for each in self.layouts]
        parts = [f"With {self.spikes} spikes, counted against Loihi 2's published limits; no chip ran it."]
        parts += [format_table(rows), self._verdict()]
        parts += [self._links()] if self.spikes == "binary" else []
        return "\n\n".join([*parts, self._activity()])

    def _verdict(self) -> str:
        room = f"{self.chips} chip{'s' * (self.chips > 1)}"
        lines = [f"It fits {room}." if self.fits else f"It does not fit {room}:", *(f"- {x}" for x in self.objections)]
        if self.chosen and self.chosen.partition:
            neurons, _, memory = map(max, zip(*self.chosen.partition, strict=True))
            lines.append(
                f"The quickest layout with room is --time-steps {self.chosen.steps}, on {self.chosen.cores:,} cores; "
                f"none holds more than {neurons:,} neurons or {memory / 1024:.0f} KiB."
            )
        return "\n".join(lines)

    def _links(self) -> str:
        if not self.all_binary:
            return "Every connection carries one-bit spikes."
        rows = [[f"{self.names[x.source]} -> {self.names[x.target]}", f"{x.synapses:,}"] for x in self.graded_links]
        share = sum(link.synapses for link in self.graded_links) / self.emitted.synapses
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
            ["energy, a rough estimate", f"{loihi.estimate_joules(seen) * 1e3:.3g} mJ"],
        ]
        return (
            f"{format_table(rows)}\nThe estimate takes the first Loihi's {loihi.JOULES_AN_OPERATION * 1e12:g} pJ an "
            f"operation and {loihi.JOULES_AN_UPDATE * 1e12:g} pJ an update (Davies et al. 2018, as in KerasSpiking)."
        )


def count_cost(graph: ir.Graph, options: Options, features: Images | None = None, chips: int = 1) -> Cost:
    network = build_network(graph, options.spikes, options.time_steps)
    emitted = lay_out(network, chips)

    @cache
    def layout(steps: int) -> Layout:
        return emitted if steps == emitted.steps else lay_out(build_network(graph, options.spikes, steps), chips)

    rows, columns = graph.input.grid
    shown = {1, emitted.steps, rows, rows * columns}
    roomy = min((steps for steps in shown if not layout(steps).objection(chips)), default=0)
    even = [*_divisors(rows), *(rows * parts for parts in _divisors(columns))]
    worth_trying = (steps for steps in even if layout(1).chips / chips <= 2 * steps and steps < roomy)
    shown.add(next((steps for steps in worth_trying if not layout(steps).objection(chips)), 1))

    links = graded_links(network) if options.spikes == "binary" else []
    return Cost(
        spikes=options.spikes,
        chips=chips,
        emitted=emitted,
        layouts=[layout(steps) for steps in sorted(shown)],
        too_wide=_too_wide(graph, network),
        graded_links=links,
        all_binary=lay_out(BinaryMapper(graph, network.strips, widest_product=64).run()) if links else None,
        activity=None if features is None else measure(network, features),
        names=[f"%{value} {type(op).__name__}" for value, op in enumerate(graph.ops)],
    )


def _too_wide(graph: ir.Graph, network: Network) -> list[ir.Value]:
    """The values that are, and those with neurons that are: a clip holds its value's distance from one end."""
    values = {value for value, proven in enumerate(prove(graph)) if proven.bits > NEURON_BITS}
    return sorted(values | {x.value for x in network.layers if x.magnitude > 2 ** (NEURON_BITS - 1)})


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _row(layout: Layout, emitted: Layout) -> list[str]:
    name = ("copy" if layout.steps == 1 else "stream") + (" (emitted)" if layout is emitted else "")
    counts = (layout.steps, layout.latency, layout.copies, layout.neurons, layout.synapses)
    at_least = "" if layout.partition else ">= "
    needs = (f"{at_least}{count:,}" for count in (layout.cores, layout.chips))
    return [name, *(f"{count:,}" for count in counts), f"{layout.bytes / 2**20:,.1f}", *needs]
