"""Which heads run on every image, and which on a sample, so that a whole detector is verified in minutes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import prove
from hcompile.targets import TARGETS
from hcompile.verify.backends import BACKENDS, ModelUnderTest
from hcompile.verify.comparison import FLOAT, INTEGER

DEFAULT_BACKENDS = (FLOAT, INTEGER, "onnx", "spiking")
NATIVE = ("onnx", "qdq", "c")  # the others are simulated
BATCH, BATCH_VALUES = 16, 20_000_000
# The interpreter's work counts values, and it makes a few times 10^8 a second.
# No clock decides, so runs are repeatable.
PRODUCTS_A_VALUE = 100
SMALL_WORK, SAMPLE_WORK, FULL_WORK = 2e6, 2e9, 2e10
LEAST_SAMPLE = 2


class Schedule(NamedTuple):
    names: list[str]  # of those that run on every image. The float head is the measure of all others, so it always does
    sampled: list[str]  # those that run on the first batch alone
    batch: int
    is_small: bool = True  # enough for a target's slower runtime too


def plan_schedule(model: ModelUnderTest, wanted: Sequence[str] | None, images: int) -> Schedule:
    program = model.program
    shipped = TARGETS.get(program.manifest.target)
    batch = max(1, min(BATCH, BATCH_VALUES // sum(math.prod(spec.shape) for spec in program.inputs)))
    chosen = wanted or ([INTEGER, shipped] if shipped else DEFAULT_BACKENDS if program.is_head else [INTEGER, "onnx"])
    work, sampled = 0 if program.is_head else interpreter_work(program.graph), []
    if work > SMALL_WORK:
        batch = max(LEAST_SAMPLE, min(batch, int(SAMPLE_WORK // work)))
        if not wanted and shipped not in (None, *NATIVE):
            batch, sampled = LEAST_SAMPLE, [chosen[1]]
        elif not wanted and work * images > FULL_WORK:
            sampled = [INTEGER]
    names = [name for name in BACKENDS if name == FLOAT or (name in chosen and name not in sampled)]
    return Schedule(names, sampled or [INTEGER] * (INTEGER not in names), batch, work <= SMALL_WORK)


def interpreter_work(graph: ir.Graph) -> float:
    """For one image."""
    work = 0.0
    for op, proven in zip(graph.ops, prove(graph), strict=True):
        products = op.weight.shape[1] if isinstance(op, ir.Dense | ir.Conv) else 0
        taps = op.window.size if isinstance(op, ir.Conv) else 1
        work += math.prod(proven.grid or ()) * proven.channels * (taps + products / PRODUCTS_A_VALUE)
    return work
