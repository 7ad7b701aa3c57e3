"""Quantization-aware fine-tuning. The float head is the teacher, so no labels are needed."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, apply
from hcompile.compiler.ir.interpreter import Images
from hcompile.quantize.inputs import InputPlan
from hcompile.quantize.matrices import Matrices
from hcompile.quantize.values import Steps, input_steps
from hcompile.terminal import counted

LOCATIONS_A_STEP = 1024  # in each band
KEPT_FLOATS = 2**27
NARROW_BITS = 8  # wider activations are left unrounded here, as it would change nothing
WEIGHT_RATE, SCALE_RATE, BIAS_RATE = 0.02, 0.002, 0.003  # the first is in steps of the integer grid
EMPHASIS = {2: 30.0, 3: 10.0}  # by weight width: how much more a sure detection counts than the background
SURE_SCORE = 0.25

Tensors = dict[ir.Value, torch.Tensor]


def distil(
    head: FloatGraph,
    plan: InputPlan,
    matrices: Matrices,
    hidden: Mapping[ir.Value, Steps],
    images: Images,
    steps: int,
    progress: bool,
) -> None:
    """Moves the weights, scales and biases in `matrices`."""
    tuned = set(matrices.leader)
    for value, op in enumerate(head.ops):
        if not tuned.isdisjoint(op.inputs):
            tuned.add(value)
    narrow = {value: each for value, each in hidden.items() if each.bits <= NARROW_BITS}
    lessons = Lessons(head, plan, narrow, tuned, images)
    layers = [matrices.matrix(leader).layer for leader in matrices.bits]
    shifts = {value: torch.zeros(len(matrices.ops[value].bias), requires_grad=True) for value in matrices.leader}
    groups = [{"params": list(shifts.values()), "lr": BIAS_RATE}]
    for layer in layers:
        step = float(layer.quant_weight().scale.detach().median())
        groups.append({"params": [layer.weight], "lr": WEIGHT_RATE * step})
        groups.append({"params": [x for x in layer.parameters() if x is not layer.weight], "lr": SCALE_RATE})
    optimiser = torch.optim.Adam(groups, eps=1e-12)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    emphasis = EMPHASIS.get(min(matrices.bits.values()), 0)
    # Rows that only make class logits stay as GPTQ left them: tuning them flattens the few high logits that matter.
    free_rows: list[torch.Tensor] = []

    for _, (values, wanted) in zip(counted("fine-tune", range(steps), progress, "step"), lessons, strict=False):
        weights = {member: each for leader in matrices.bits for member, each in matrices.in_float_graph(leader).items()}
        for value in sorted(tuned):
            inputs = [values[source] for source in head.ops[value].inputs]
            y = (
                weights[value](inputs[0], inputs) + shifts[value]
                if value in weights
                else apply(head.ops[value], inputs)
            )
            values[value] = narrow[value](y, inputs) if value in narrow else y
        classes, *others = torch.stack([_losses(band.outputs, values, wanted, emphasis) for band in head.bands]).sum(0)
        if not free_rows:
            free_rows = [_rows_reaching(sum(others), layer) for layer in layers]
        optimiser.zero_grad()
        (classes + sum(others)).backward()
        for layer, free in zip(layers, free_rows, strict=True):
            for parameter in layer.parameters():
                parameter.grad = None if parameter.grad is None else parameter.grad * free
        optimiser.step()
        schedule.step()
    for value, shift in shifts.items():
        matrices.matrix(matrices.leader[value]).biases[value] += shift.detach().numpy()


def _rows_reaching(loss: Any, layer: torch.nn.Linear) -> torch.Tensor:
    if not loss.requires_grad:
        return torch.zeros(len(layer.weight), 1)
    (gradient,) = torch.autograd.grad(loss, layer.weight, retain_graph=True, materialize_grads=True)
    return gradient.any(dim=1, keepdim=True).float()


def _losses(outputs: tuple[ir.Value, ...], values: Tensors, wanted: Tensors, emphasis: float) -> torch.Tensor:
    """Squared error. Boxes count most where they become detections; such weights on classes would overfit."""
    scores = wanted[outputs[0]].amax(-1, keepdim=True).sigmoid() * wanted[outputs[2]].sigmoid()
    by_location = 1 + emphasis * (scores / SURE_SCORE).square().clamp(max=1)
    pairs = zip(outputs, (torch.ones(1), by_location, by_location), strict=True)
    return torch.stack([((values[x] - wanted[x]).square() * weight).mean() for x, weight in pairs])


class Lessons:
    """Endless batches of what the tuned ops read, and of the float head's outputs."""

    def __init__(
        self, head: FloatGraph, plan: InputPlan, narrow: Mapping[ir.Value, Steps], tuned: set[ir.Value], images: Images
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
                torch.tensor(image), {**input_steps(self.head, self.plan, image), **self.narrow}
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
