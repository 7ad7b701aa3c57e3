"""GPTQ for few bits, with each location weighted by what an error there costs the objective."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hcompile.compiler import ir
from hcompile.compiler.ir.fixed_point import by_weight
from hcompile.compiler.ir.floatgraph import FloatGraph, Trained
from hcompile.compiler.ir.interpreter import Images
from hcompile.errors import refuse_unused
from hcompile.quantize.calibration import is_depthwise
from hcompile.quantize.objective import Objective
from hcompile.quantize.tuning.allocation import allocate, row_costs
from hcompile.quantize.tuning.curvature import Curvature, fit_objective, measure_curvatures, pooled
from hcompile.quantize.tuning.hessians import Hessians, affords_by_row
from hcompile.quantize.tuning.search import Search
from hcompile.quantize.weights import DEPTHWISE_BITS, BoundedLinear, Int8WeightPerChannelFloat
from hcompile.settings import Settings

WEIGHTED_BITS = 6  # at this width and below
EXTRA_BITS = {2: 1, 3: 0.5, 4: 0.25}  # the default, by width
OWN_SHARE = 0.1  # rows with less of a Hessian of their own share one
HELD_FLOATS = 2**24  # of rows' own Hessians at once
ROW_GROUPS = 8


class WeightedRounding:
    """`owners` maps each matrix to the first of those that share its integers. Nothing is measured until needed."""

    def __init__(
        self,
        graph: FloatGraph,
        owners: Mapping[ir.Value, ir.Value],
        images: Images | None,
        settings: Settings,
        objective: Objective,
    ) -> None:
        self.graph, self.images, self.objective, self.bits = graph, images, objective, settings.weight_bits
        usable = images is not None and settings.rounding == "gptq"
        self.ops = {value: op for value, op in enumerate(graph.ops) if isinstance(op, ir.Dense | ir.Conv)}
        self.stored = {value: op for value, op in self.ops.items() if owners.get(value, value) == value}
        self.owners = {x: own for x, own in owners.items() if usable and ir.groups_of(self.ops[x]) == 1}
        self.extra_bits = EXTRA_BITS.get(self.bits, 0) if settings.extra_bits is None else settings.extra_bits
        if settings.extra_bits and not usable:
            refuse_unused("extra_bits", "it needs --calib" if images is None else "it needs --rounding gptq")
        elif settings.extra_bits and self.bits > WEIGHTED_BITS:
            refuse_unused("extra_bits", f"it needs --weight-bits {WEIGHTED_BITS} or fewer")

    def covers(self, owner: ir.Value, bits: int) -> bool:
        return owner in self.owners and bits <= WEIGHTED_BITS

    @cached_property
    def curvatures(self) -> dict[ir.Value, Curvature]:
        assert self.images is not None
        objective = fit_objective(self.objective, self.graph, self.images)
        return measure_curvatures(self.graph, list(self.owners), self.images, objective)

    @cached_property
    def widths(self) -> dict[ir.Value, np.ndarray]:
        """Of each row, by owner, if any may be wider than the user's width."""
        if not (self.extra_bits and self.owners and self.bits <= WEIGHTED_BITS):
            return {}
        costs: dict[ir.Value, np.ndarray] = {}
        for value, owner in self.owners.items():
            costs[owner] = costs.get(owner, 0) + row_costs(self.curvatures[value], self.ops[value].weight)
        room = (self.bits + self.extra_bits) * sum(op.weight.size for op in self.stored.values()) - self._total_bits({})
        columns = [self.ops[owner].weight.shape[1] for owner in costs]
        return dict(zip(costs, allocate(list(costs.values()), columns, self.bits, room), strict=True))

    def describe(self) -> list[str]:
        """For the user, if some rows are wider than was asked for."""
        causes = []
        if any(map(_stays_wide, self.ops.values())) and self.bits < DEPTHWISE_BITS:
            causes.append(f"depthwise convolutions keep {DEPTHWISE_BITS}")
        if (widest := max((each.max() for each in self.widths.values()), default=0)) > self.bits:
            causes.append(f"the rows that matter most have up to {widest} (--extra-bits 0 keeps them at {self.bits})")
        if not causes:
            return []
        average = self._total_bits(self.widths) / sum(op.weight.size for op in self.stored.values())
        return [f"the weights take {average:.2f} bits on average, since {' and '.join(causes)}"]

    @torch.no_grad()
    def round(
        self, weight: np.ndarray, bits: int, input_scale: np.ndarray, factors: Mapping[ir.Value, np.ndarray]
    ) -> tuple[BoundedLinear, Tensor]:
        """The layer, and each row's mean input. The arguments are as in `Matrix`; the owner is the first member."""
        owner = next(iter(factors))
        parts = [(self.curvatures[member], torch.tensor(factor).float()) for member, factor in factors.items()]
        curvature = pooled(each._replace(slopes=each.slopes * factor) for each, factor in parts)
        curvature.inputs.div_(torch.tensor(by_weight(self.ops[owner], input_scale)).float())
        widths = torch.tensor(self.widths.get(owner, np.full(len(weight), bits)))
        exact = torch.tensor(weight).float()
        by_row = affords_by_row(op.weight.shape for op in self.stored.values())
        integers, steps, means = _search(exact, widths, curvature, by_row)
        return _layer(integers, steps, widths, exact != 0), means

    def _total_bits(self, widths: Mapping[ir.Value, np.ndarray]) -> float:
        return sum(
            op.weight.size * float(np.mean(widths.get(value, DEPTHWISE_BITS if _stays_wide(op) else self.bits)))
            for value, op in self.stored.items()
        )


def _stays_wide(op: ir.Op) -> bool:
    return is_depthwise(op) and not isinstance(op, Trained)


def _layer(integers: Tensor, steps: Tensor, widths: Tensor, free: Tensor) -> BoundedLinear:
    """Brevitas's layer, with a step and a width for each row."""
    limits = 2.0 ** (widths[:, None] - 1) - 1
    layer = BoundedLinear(
        *integers.shape[::-1],
        bias=False,
        weight_quant=Int8WeightPerChannelFloat,
        weight_bit_width=int(widths.max()),
        weight_scaling_impl_type="parameter",
        weight_scaling_init=steps[:, None] * limits.max(),
    )
    layer.weight.data, layer.highest, layer.lowest = integers * steps[:, None], free * limits, free * -limits
    return layer.eval()


def _search(weight: Tensor, widths: Tensor, curvature: Curvature, by_row: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Integers, steps and mean inputs, a group of rows at a time.

    Rows that feed the same outputs make up for each other's errors, as a row's columns do. The finest go last.
    """
    hessians, coupling = Hessians(curvature), curvature.coupling()
    shared, order = Search(hessians.shared[None]), (coupling.diagonal() * 4.0**-widths).argsort(descending=True)
    aim, integers, steps = weight.clone(), torch.zeros_like(weight), torch.zeros(len(weight))
    means = hessians.mean.repeat(len(weight), 1)
    for rows in order.chunk(max(ROW_GROUPS, by_row * weight.numel() * weight.shape[1] // HELD_FLOATS)):
        search = shared
        if by_row and hessians.own_share[rows].mean() > OWN_SHARE:
            means[rows], own = map(torch.stack, zip(*map(hessians.of_row, rows.tolist()), strict=True))
            search = Search(own)
        integers[rows], steps[rows] = search(aim[rows], widths[rows], weight[rows] != 0)
        order, error = order[len(rows) :], aim[rows] - integers[rows] * steps[rows, None]
        aim[order] += torch.linalg.solve(coupling[order][:, order], coupling[order][:, rows]).float() @ error
    return integers, steps, means
