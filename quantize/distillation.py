"""Quantization-aware fine-tuning. The float head is the teacher, so no labels are needed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, apply
from hcompile.compiler.ir.interpreter import Images
from hcompile.quantize.matrices import Matrices
from hcompile.quantize.plan import InputPlan
from hcompile.quantize.simulation import Rounding, input_roundings
from hcompile.terminal import counted

LOCATIONS_A_STEP = 1024  # on each grid
KEPT_FLOATS = 2**27
NARROW_BITS = 8  # wider activations are left unrounded here, as it would change nothing
WEIGHT_RATE, SCALE_RATE, BIAS_RATE = 0.02, 0.002, 0.003  # the first is in steps of the integer grid
EMPHASIS = {2: 30.0, 3: 10.0}  # by weight width: how much more a salient location counts than the rest

Tensors = dict[ir.Value, torch.Tensor]


class Objective(Protocol):
    """Where error matters to the model's task. The outputs share their locations."""

    @property
    def output_weights(self) -> Mapping[str, float]:
        """The harm of a like squared error in each output."""

    @property
    def tuned_outputs(self) -> Sequence[str]:
        """Rows of a matrix that reach none of these stay as they were rounded."""

    def salience(self, outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """From 0 to 1 at each location: how much the tuned outputs matter there."""


def distil(
    head: FloatGraph,
    plan: InputPlan,
    matrices: Matrices,
    hidden: Mapping[ir.Value, Rounding],
    images: Images,
    objective: Objective,
    steps: int,
    progress: bool,
) -> None:
    """Moves the weights, scales and biases in `matrices`."""
    tuned = set(matrices.owner)
    for value, op in enumerate(head.ops):
        if not tuned.isdisjoint(op.inputs):
            tuned.add(value)
    narrow = {value: each for value, each in hidden.items() if each.bits <= NARROW_BITS}
    batches = Batches(head, plan, narrow, tuned, images)
    layers = [matrices.matrix(owner).layer for owner in matrices.bits]
    shifts = {value: torch.zeros(len(matrices.ops[value].bias), requires_grad=True) for value in matrices.owner}
    groups = [{"params": list(shifts.values()), "lr": BIAS_RATE}]
    for layer in layers:
        step = float(layer.quant_weight().scale.detach().median())
        groups.append({"params": [layer.weight], "lr": WEIGHT_RATE * step})
        groups.append({"params": [x for x in layer.parameters() if x is not layer.weight], "lr": SCALE_RATE})
    optimiser = torch.optim.Adam(groups, eps=1e-12)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    emphasis = EMPHASIS.get(min(matrices.bits.values()), 0)
    free_rows: list[torch.Tensor] = []

    for _, (values, wanted) in zip(counted("fine-tune", range(steps), progress, "step"), batches, strict=False):
        weights = {member: each for owner in matrices.bits for member, each in matrices.in_float_graph(owner).items()}
        for value in sorted(tuned):
            inputs = [values[source] for source in head.ops[value].inputs]
            y = (
                weights[value](inputs[0], inputs) + shifts[value]
                if value in weights
                else apply(head.ops[value], inputs)
            )
            values[value] = narrow[value](y, inputs) if value in narrow else y
        losses = _losses(head, objective, values, wanted, emphasis)
        if not free_rows:
            free_rows = [_rows_reaching(sum(losses[x] for x in objective.tuned_outputs), layer) for layer in layers]
        optimiser.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        for layer, free in zip(layers, free_rows, strict=True):
            for parameter in layer.parameters():
                parameter.grad = None if parameter.grad is None else parameter.grad * free
        optimiser.step()
        schedule.step()
    for value, shift in shifts.items():
        matrices.matrix(matrices.owner[value]).biases[value] += shift.detach().numpy()


def _rows_reaching(loss: Any, layer: torch.nn.Linear) -> torch.Tensor:
    if not loss.requires_grad:
        return torch.zeros(len(layer.weight), 1)
    (gradient,) = torch.autograd.grad(loss, layer.weight, retain_graph=True, materialize_grads=True)
    return gradient.any(dim=1, keepdim=True).float()


def _losses(
    head: FloatGraph, objective: Objective, values: Tensors, wanted: Tensors, emphasis: float
) -> dict[str, torch.Tensor]:
    """Each output's squared error."""
    losses = dict.fromkeys(head.outputs, torch.zeros(()))
    for aligned in zip(*(output.values for output in head.outputs.values()), strict=True):
        parts = dict(zip(head.outputs, aligned, strict=True))
        by_location = 1 + emphasis * objective.salience({name: wanted[x] for name, x in parts.items()})
        for name, x in parts.items():
            weight = by_location if name in objective.tuned_outputs else 1
            losses[name] = losses[name] + ((values[x] - wanted[x]).square() * weight).mean()
    return losses


class Batches:
    """Endless batches of what the tuned ops read, and of the float head's outputs."""

    def __init__(
        self,
        head: FloatGraph,
        plan: InputPlan,
        narrow: Mapping[ir.Value, Rounding],
        tuned: set[ir.Value],
        images: Images,
    ) -> None:
        self.head, self.plan, self.narrow, self.images = head, plan, narrow, images
        self.given = ({x for value in tuned for x in head.ops[value].inputs} | set(head.output_values)) - tuned
        self.by_location = not any(isinstance(head.ops[value], ir.Resample) for value in tuned)
        self.random = np.random.default_rng(0)

    @torch.no_grad()
    def of_image(self, index: int) -> tuple[Tensors, Tensors]:
        image = np.asarray(self.images[index], np.float32)[None]
        exact = rounded = self.head.evaluate(torch.tensor(image))
        if self.plan.bits < NARROW_BITS or self.narrow:
            rounded = self.head.evaluate(
                torch.tensor(image), {**input_roundings(self.head, self.plan, image), **self.narrow}
            )
        return {x: rounded[x] for x in self.given}, {x: exact[x] for x in self.head.output_values}

    def __iter__(self) -> Iterator[tuple[Tensors, Tensors]]:
        while not self.by_location:
            yield from map(self.of_image, self.random.permutation(len(self.images)).tolist())
        # Nothing tuned looks at its neighbours, so locations can be drawn from all images at once.
        size = sum(x.numel() for side in self.of_image(0) for x in side.values())
        share = min(1, KEPT_FLOATS / size / len(self.images))
        kept: tuple[dict[ir.Value, list[torch.Tensor]], ...] = ({}, {})
        for index in range(len(self.images)):
            for store, side in zip(kept, self.of_image(index), strict=True):
                for value, x in side.items():
                    count = x.shape[1] * x.shape[2]
                    chosen = np.random.default_rng(index).permutation(count)[: max(1, int(share * count))]
                    store.setdefault(value, []).append(x.flatten(0, 2)[chosen])
        given, wanted = ({value: torch.cat(store.pop(value)) for value in list(store)} for store in kept)
        while True:
            draw = torch.tensor(self.random.random(LOCATIONS_A_STEP))
            yield (
                {v: x[(draw * len(x)).long()] for v, x in given.items()},
                {v: x[(draw * len(x)).long()] for v, x in wanted.items()},
            )
