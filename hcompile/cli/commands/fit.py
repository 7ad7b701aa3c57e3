from typing import Any

import hcompile
from hcompile.cli.commands.train import add_examples, need_examples
from hcompile.cli.options import DEFAULT_MODEL, Parser
from hcompile.terminal import say
from hcompile.train.recipe import Recipe


def add_options(parser: Parser) -> None:
    parser.option("--head", "NAME", "prototype, cofiber_linear, linear or scale5")
    parser.option("--output", "MODEL", f"the checkpoint to write (default: {DEFAULT_MODEL})")
    add_examples(parser)
    parser.fields(Recipe, "seed")
    parser.option("--neighbours", "LIST", "further inputs: mean, differences, or mean,differences")
    parser.option("--products", "K", "further inputs: the products of the K best channels, such as 30", type=int)
    parser.option("--fourier", "N", "further inputs: N random Fourier features, such as 256", type=int)
    parser.option("--projections", "N", "read N random projections in place of the channels, such as 200", type=int)
    parser.option("--ridge", "X", "the penalty, as a share of the inputs' mean variance", type=float)
    parser.option("--circuit", "CLASS", "fit a threshold unit for this class alone, on a few channels")
    parser.option("--channels", "K", "how many channels the circuit reads (default: 20)", type=int)
    parser.option("--search", "greedy|evolve", "how the circuit's channels are chosen (default: greedy)")
    parser.settings("grid", "stride", "letterbox")


def run(output: str = DEFAULT_MODEL, **options: Any) -> int:
    need_examples("fit", options)
    fitted = hcompile.fit_head(output, progress=True, **options)
    say(f"Wrote {fitted.path}: {fitted.parameters:,} parameters, {len(fitted.class_names)} classes")
    if unit := fitted.circuit:
        say(f"channels: {' '.join(map(str, unit.channels))} (about {unit.gates:,} gates)")
        say(f"held out: F1 {unit.f1:.3f}, precision {unit.precision:.3f}, recall {unit.recall:.3f}")
    return 0
