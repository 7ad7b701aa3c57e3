"""Heads and features for tests, and a forward pass that shares no code with hcompile."""

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler import ir
from hcompile.compiler.detector import OUTPUT_NAMES, Band, Detector
from hcompile.compiler.frontend.cofiber import build_head
from hcompile.compiler.frontend.roles import assign_roles
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.ranges import output_grids
from hcompile.job import CompileJob
from hcompile.pipeline import lower_and_check, make_planner
from hcompile.provenance import Provenance
from hcompile.settings import Origin, Settings, parse_settings
from hcompile.targets import options_of

KINDS = ("prototype", "cofiber_linear", "linear", "box32", "dim20")
CHANNELS, CLASSES, GRID = 48, 6, (8, 12)


def make_state(kind, channels=CHANNELS, classes=CLASSES, bands=3, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    def matrix(rows, columns, gain=0.7):
        return gain * normal(rows, columns) / columns**0.5

    width = 20 if kind == "dim20" else channels
    state = {
        "cls_weight": matrix(classes, width),
        "cls_bias": 0.3 * normal(classes) - 2,
        "ctr_weight": matrix(1, width),
        "ctr_bias": 0.3 * normal(1),
    }
    if kind in ("box32", "dim20"):
        hidden = 32 if kind == "box32" else 16
        state |= {"reg_hidden.weight": matrix(hidden, width), "reg_hidden.bias": 0.3 * normal(hidden)}
        state |= {"reg_out.weight": matrix(4, hidden), "reg_out.bias": 3 + 0.1 * normal(4)}
    else:
        state |= {"reg_weight": matrix(4, width, 0.3), "reg_bias": 3 + 0.1 * normal(4)}
    if kind != "prototype":
        state["scale_params"] = 1 + 0.1 * torch.arange(bands)
    if kind == "dim20":
        state["project.weight"] = matrix(width, channels, 1)
    for band in range(bands if kind in ("linear", "box32", "dim20") else 0):
        state[f"scale_norms.{band}.weight"] = 1 + 0.2 * normal(channels)
        state[f"scale_norms.{band}.bias"] = 0.1 * normal(channels)
    return state


def forward(state, features, activation=F.gelu):
    state = {name: tensor.double() for name, tensor in state.items()}
    rest = torch.tensor(np.asarray(features)).double()
    scales = state.get("scale_params", [1])
    outputs = []
    for band, scale in enumerate(scales):
        x = rest
        if band < len(scales) - 1:
            rest = F.avg_pool2d(x, 2)
            x = x - F.interpolate(rest, x.shape[2:], mode="bilinear", align_corners=False)
        x = x.flatten(2).transpose(1, 2)
        if "scale_norms.0.weight" in state:
            x = F.layer_norm(x, x.shape[2:], state[f"scale_norms.{band}.weight"], state[f"scale_norms.{band}.bias"])
        if "project.weight" in state:
            x = F.linear(x, state["project.weight"])
        if "reg_weight" in state:
            boxes = F.linear(x, state["reg_weight"], state["reg_bias"])
        else:
            hidden = activation(F.linear(x, state["reg_hidden.weight"], state["reg_hidden.bias"]))
            boxes = F.linear(hidden, state["reg_out.weight"], state["reg_out.bias"])
        centerness = F.linear(x, state["ctr_weight"], state["ctr_bias"])[..., 0]
        outputs.append((F.linear(x, state["cls_weight"], state["cls_bias"]), boxes * scale, centerness))
    return tuple(torch.cat(parts, dim=1).numpy() for parts in zip(*outputs, strict=True))


def features_like_a_backbone(count, channels=CHANNELS, grid=GRID, seed=0):
    """Channels differ in size and offset in the same way for every seed, and neighbours are alike."""
    fixed, random = np.random.default_rng(channels), np.random.default_rng(seed)
    noise = random.standard_normal((count, channels, grid[0] + 1, grid[1] + 1))
    smooth = (noise[..., 1:, 1:] + noise[..., :-1, 1:] + noise[..., 1:, :-1]) / 3**0.5
    return (smooth * fixed.uniform(0.7, 1.6, (channels, 1, 1)) + fixed.normal(0, 0.3, (channels, 1, 1))).astype(
        np.float32
    )


def extreme_features(graph, seed=0):
    """Inputs at and past the ends of a graph's range, on exact ties, and tiny."""
    form, random = graph.input_format, np.random.default_rng(seed)
    shape = (len(form.scale), *graph.input.grid)
    scale, low, high = (each[:, None, None] for each in (form.scale, form.low, form.high))
    checker = np.indices(shape[1:]).sum(axis=0) % 2
    images = [
        np.where(random.random(shape) < 0.5, low, high) * scale,
        np.where(checker, low, high) * scale * 2.0**form.max_exponent,
        np.broadcast_to(high * scale, shape),
        np.broadcast_to(low * scale * 3, shape),
        (np.floor(random.uniform(low, high, shape)) + 0.5) * scale,
        random.uniform(low, high, shape) * scale * 2.0 ** (form.max_exponent // 2),
        random.integers(-1, 2, shape) * scale,
        np.zeros(shape),
    ]
    return np.stack(images).astype(np.float32)


def integer_head(state, calibration=None, grid=GRID, **settings):
    """The threshold graph of a state dict."""
    resolved = parse_settings({"activation": "gelu", **settings})
    roles = assign_roles({name: tensor.double().numpy() for name, tensor in state.items()})
    return quantized((*build_head(roles, grid, resolved), resolved), calibration)


def as_job(float_head, calibration):
    graph, detector, settings = float_head
    return CompileJob(graph, detector, Origin("head", "", 0, 0), Provenance(), settings, calibration, None, None)


def quantized(float_head, calibration=None):
    """The threshold graph of a float graph, its description and its settings."""
    job = as_job(float_head, calibration)
    planner = make_planner(job)
    return lower_and_check(job, planner, planner.plan()).graph


def finish_bands(builder, bands):
    """Each band is the parts of a head's three outputs."""
    classes, boxes, centerness = zip(*bands, strict=True)
    squeezed = [part._replace(scale=part.scale.squeeze()) for part in centerness]
    return builder.finish(dict(zip(OUTPUT_NAMES, (classes, boxes, squeezed), strict=True)))


def emit(target, graph, folder, **options):
    """`target` is a backend module."""
    name, (first, *_) = target.__name__.split(".")[-2].replace("_", "-"), graph.outputs
    bands = [Band(2**k, *grid) for k, grid in enumerate(output_grids(graph)[first])]
    target.emit(
        graph, Detector(graph.outputs[first][0].scale.size, bands), options_of(name, Settings(**options)), folder
    )


def errors(found, wanted):
    return [float(np.sqrt(np.mean((a - b) ** 2))) for a, b in zip(found, wanted, strict=True)]


def mismatches(found, wanted):
    assert [each.shape for each in found] == [each.shape for each in wanted]
    return sum(int((a != b).sum()) for a, b in zip(found, wanted, strict=True))


def integer_input(low, high, channels=1, grid=(1, 1), scale=1):
    """A builder, with one input."""
    graph, scale = Builder(), np.full(channels, scale, np.float32)
    low, high = np.full(channels, low), np.full(channels, high)
    graph.add(ir.Input((), "features", grid, scale, low, high, np.float32(low * scale), np.float32(high * scale)))
    return graph
