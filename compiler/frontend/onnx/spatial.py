"""ONNX's ops that read a neighbourhood, in torch's."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.calls import MAX_ELEMENTS, Unsupported
from hcompile.compiler.frontend.onnx.nodes import Node

PADDING_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}


def conv(node: Node) -> torch.Tensor:
    window = _window(node, node.tensor(1).shape[2:])
    x, padding = _padded(node.x, window, 0)
    return F.conv2d(x, node.tensor(1), node.tensor(2), window.stride, padding, window.dilation, node.get("group", 1))


def conv_transpose(node: Node) -> torch.Tensor:
    """The whole result, cropped by the padding."""
    x, weight, extra = node.x, node.tensor(1), node.get("output_padding", [0, 0])
    window = _window(node, weight.shape[2:])
    y = F.conv_transpose2d(x, weight, node.tensor(2), window.stride, 0, extra, node.get("group", 1), window.dilation)
    before, after, mode = window.before, window.after, node.get("auto_pad", "NOTSET")
    same = np.multiply(x.shape[2:], window.stride) if mode.startswith("SAME") else None
    if (wanted := node.get("output_shape", same)) is not None:
        before, after = _halves(np.subtract(y.shape[2:], wanted[-2:]), mode == "SAME_UPPER")
    if min(*before, *after) < 0:
        raise Unsupported("its output is larger than its kernel reaches")
    return y[:, :, before[0] : y.shape[2] - after[0], before[1] : y.shape[3] - after[1]]


def max_pool(node: Node) -> torch.Tensor:
    window = _rounded_up(node, _window(node, node.get("kernel_shape")))
    x, padding = _padded(node.x, window, -math.inf, within=min(window.kernel) // 2)
    return F.max_pool2d(x, window.kernel, window.stride, padding, window.dilation)


def average_pool(node: Node) -> torch.Tensor:
    window = _window(node, node.get("kernel_shape"))
    if window.dilation != (1, 1):
        raise Unsupported("a dilated average is unsupported")
    counts_padding, rounds_up = bool(node.get("count_include_pad", 0)), bool(node.get("ceil_mode", 0))

    def pooled(maps: torch.Tensor) -> torch.Tensor:
        x, padding = _padded(maps, window, 0, within=min(window.kernel) // 2)
        return F.avg_pool2d(x, window.kernel, window.stride, padding, rounds_up, counts_padding)

    y = pooled(node.x)
    shares = pooled(torch.ones(1, 1, *node.x.shape[2:]))  # below 1 where zeros were added first
    return y if counts_padding or bool((shares == 1).all()) else y / shares


def pad(node: Node) -> torch.Tensor:
    x, mode, pads = node.x, node.get("mode", "constant"), np.zeros((2, node.x.ndim), int)
    pads[:, node.get("axes", slice(None), 3)] = np.reshape(node.get("pads", position=1), (2, -1))
    if not pads.any():
        return x
    order = np.argsort(pads.any(axis=0), kind="stable").tolist()  # torch pads the last axes
    if x.ndim != 4 or pads[:, order[:2]].any():
        raise Unsupported("it pads more than the rows and columns of maps")
    order = [0, 1, 2, 3] if not pads[:, :2].any() else [0, 3, 1, 2] if not pads[:, [0, 3]].any() else order
    widths = pads[:, order[:1:-1]].T.ravel().tolist()
    fill = {"value": node.number("value", 0, 2)} if mode == "constant" else {"mode": PADDING_MODES[mode]}
    return F.pad(x.permute(order), widths, **fill).permute(np.argsort(order).tolist())


def resize(node: Node) -> torch.Tensor:
    """Upsample too, which is what Resize was before opset 11."""
    x, is_old = node.x, node.opset < 11
    axes, mode = node.get("axes", slice(None)), node.get("mode", "nearest")
    if node.get("antialias") or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unsupported("antialiasing and keeping the aspect ratio are unsupported")
    sides, scales = np.array(x.shape), np.ones(x.ndim, np.float32)
    if given := node.get("scales", position=1 if is_old else 2):
        scales[axes] = given
        sizes = np.floor(sides.astype(np.float32) * scales).astype(int)
    else:
        sizes = sides.copy()
        sizes[axes] = node.get("sizes", position=3)
        scales = (sizes / sides).astype(np.float32)
    if not 0 < sizes.prod(dtype=float) <= MAX_ELEMENTS:
        raise Unsupported(f"a tensor may have 1 to {MAX_ELEMENTS:,} elements")
    mapping = node.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    if mode != "nearest":
        return _interpolated(node, sizes, scales, mapping)
    for axis in np.flatnonzero(scales != 1).tolist():
        rounding = node.get("nearest_mode", "round_prefer_floor")
        rounding = ("floor" if scales[axis] > 1 else "ceil") if is_old else rounding
        index = ROUNDINGS[rounding](_positions(mapping, sides[axis], sizes[axis], scales[axis]))
        x = x.index_select(axis, torch.from_numpy(index.clip(0, sides[axis] - 1).astype(np.int64)))
    return x


def _positions(mapping: str, side: int, size: int, scale: np.float32) -> np.ndarray:
    """Where in the input each output lies."""
    index = np.arange(size, dtype=np.float32)
    match mapping:
        case "asymmetric":
            return index / scale
        case "align_corners":
            return index * (side - 1) / max(size - 1, 1)
        case "half_pixel" | "pytorch_half_pixel":
            return (index + 0.5) / scale - 0.5 if size > 1 or mapping == "half_pixel" else index
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
    raise Unsupported(f"the coordinate transformation {mapping} is unsupported")


def _interpolated(node: Node, sizes: np.ndarray, scales: np.ndarray, mapping: str) -> torch.Tensor:
    order = [0, 1, 2, 3] if (scales[:2] == 1).all() else [0, 3, 1, 2]
    if node.x.ndim != 4 or (scales[order[:2]] != 1).any():
        raise Unsupported("it interpolates more than the rows and columns of maps")
    x, (rows, columns) = node.x.permute(order), sizes[order[2:]].tolist()
    mode = "bicubic" if node.get("mode") == "cubic" else "bilinear"
    if mode == "bicubic" and (node.get("cubic_coeff_a", -0.75) != -0.75 or node.get("exclude_outside")):
        raise Unsupported("its cubic kernel is not torch's")
    is_whole = np.allclose(np.array(node.x.shape) * scales, sizes, rtol=1e-6)
    if mapping == "pytorch_half_pixel" and 1 in sizes[scales != 1]:
        raise Unsupported("it shrinks a side to 1 by pytorch_half_pixel, which is unsupported")
    keeps_a_side = ((sizes == node.x.shape) & (scales != 1)).any()  # which torch would copy
    if not is_whole and (mapping == "asymmetric" or keeps_a_side):
        raise Unsupported("its scales give no whole size, which is unsupported here; export it with sizes")
    if mapping == "asymmetric":  # the same as aligning the corners of maps with one more row and column
        y = F.interpolate(F.pad(x, (0, 1, 0, 1), "replicate"), (rows + 1, columns + 1), None, mode, True)[..., :-1, :-1]
    elif mapping == "align_corners" or (mapping.endswith("half_pixel") and is_whole):
        y = F.interpolate(x, (rows, columns), None, mode, mapping == "align_corners")
    elif mapping.endswith("half_pixel"):
        enough = np.maximum(scales, (sizes + 1e-9) / node.x.shape)  # torch finds the size in float64, and rounds down
        y = F.interpolate(x, None, enough[order[2:]].tolist(), mode, False)
    else:
        raise Unsupported(f"the coordinate transformation {mapping} is unsupported")
    return y.permute(np.argsort(order).tolist())


def _window(node: Node, kernel: Sequence[int]) -> ir.Window:
    if len(kernel) != 2:
        raise Unsupported(f"it has {len(kernel)} spatial axes, and only 2 are supported")
    stride, dilation = (tuple(node.get(name, (1, 1))) for name in ("strides", "dilations"))
    top, left, bottom, right = node.get("pads", (0, 0, 0, 0))
    before, after = (top, left), (bottom, right)
    if (mode := node.get("auto_pad", "NOTSET")).startswith("SAME"):
        sides = np.array(node.x.shape[2:])
        reach = (-(-sides // stride) - 1) * stride + (np.array(kernel) - 1) * dilation + 1
        before, after = _halves((reach - sides).clip(0), mode == "SAME_UPPER")
    elif mode == "VALID":
        before = after = (0, 0)
    return ir.Window((kernel[0], kernel[1]), stride, dilation, before, after)


def _halves(total: np.ndarray, larger_after: bool) -> tuple[ir.Grid, ir.Grid]:
    smaller, larger = tuple((total // 2).tolist()), tuple((total - total // 2).tolist())
    return (smaller, larger) if larger_after else (larger, smaller)


def _rounded_up(node: Node, window: ir.Window) -> ir.Window:
    """`ceil_mode` as padding, for one more window wherever that begins within the input."""
    if not node.get("ceil_mode"):
        return window
    sides, stride = np.array(node.x.shape[2:]), np.array(window.stride)
    left_over = (sides + window.before + window.after - (np.array(window.kernel) - 1) * window.dilation - 1) % stride
    begins_inside = np.array(window.output_grid((sides[0], sides[1]))) * stride < sides + window.before
    return window._replace(after=tuple((window.after + -left_over % stride * begins_inside).tolist()))


def _padded(x: torch.Tensor, window: ir.Window, fill: float, within: float = math.inf) -> tuple[torch.Tensor, ir.Grid]:
    """x, and the padding that is left to torch's op. That pads both ends alike, and by no more than `within`."""
    if window.before == window.after and max(window.before) <= within:
        return x, window.before
    (top, left), (bottom, right) = window.before, window.after
    return F.pad(x, (left, right, top, bottom), value=fill), (0, 0)
