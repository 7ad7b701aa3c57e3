"""Moves values between locations. NIR has no reshape, transpose or upsampling, so Conv1d does all three."""

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.nir.network import Network, Node

RADIX = 4  # more means fewer nodes, but their work grows with its square


def resample(network: Network, x: Node, grid: ir.Grid, op: ir.Resample) -> Node:
    """Three times the last axis becomes the first, through a matrix: CHW to WCH to HWC to CHW."""
    columns = ir.tap_matrix(op.column_index, op.column_weight, grid[1])
    rows = ir.tap_matrix(op.row_index, op.row_weight, grid[0])
    for matrix in (columns, rows, np.eye(x.shape[0])):
        x = network.convolve([_in_one_row(network, x)], matrix[:, None, :], stride=matrix.shape[1])
    return x


def place(network: Network, x: Node, before: int, after: int) -> Node:
    """x among zeros. Of two taps a padding apart, the first moves x to the end and the second leaves it."""
    for tap, zeros in enumerate((before, after)):
        if zeros:
            x = network.convolve([x], np.eye(x.shape[0])[:, :, None] * np.eye(2)[tap], gap=zeros, pad=zeros)
    return x


def _in_one_row(network: Network, x: Node) -> Node:
    """[channels, length] as [1, channels * length]."""
    size = x.shape[0] * x.shape[1]
    while x.shape[0] > 1:
        channels, length = x.shape
        group, each = min(RADIX, channels), np.arange(channels)
        weight = np.zeros((-(-channels // group), channels, group))
        weight[each // group, each, group - 1 - each % group] = 1
        x = network.convolve([x], weight, gap=length, pad=(group - 1) * length)
    if spare := x.shape[1] - size:
        x = network.convolve([x], np.array([[[1, 0]]]), gap=spare)
    return x
