"""Quantizes a whole network, such as an ONNX file or a backbone. With calibration it keeps bytes between layers."""

from functools import cache, partial

from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.compiler.ir.interpreter import Images
from hcompile.compiler.passes.fold_network import fold_network
from hcompile.errors import refuse_unused
from hcompile.quantize import check as head_check
from hcompile.quantize import fake as head_fake
from hcompile.quantize.calibration import PROBED_IMAGES, batch_of, calibrate
from hcompile.quantize.lowering import lower
from hcompile.quantize.network.check import checked_errors
from hcompile.quantize.network.fake import fake_quantized
from hcompile.quantize.network.joining import join
from hcompile.quantize.network.planner import NetworkPlanner
from hcompile.quantize.objective import SquaredError
from hcompile.quantize.plan import describe_plan
from hcompile.quantize.planner import Planner
from hcompile.quantize.result import QuantizedNetwork
from hcompile.quantize.transformer import has_attention, quantize_transformer
from hcompile.settings import Settings

__all__ = ["QuantizedNetwork", "join", "quantize_network"]


def quantize_network(
    graph: FloatGraph, images: Images | None, settings: Settings, progress: bool = False
) -> QuantizedNetwork:
    """An image is its maps [C, H, W], or a tuple of them where there are several inputs."""
    for name in ("fine_tune", "extra_bits"):
        if getattr(settings, name):
            refuse_unused(name, "it is for a head, and this is a whole network")
    graph = fold_network(graph, settings.weight_bits)
    if images is None:
        return _like_a_head(graph, settings)
    if has_attention(graph):
        network, probed = quantize_transformer(graph, images, settings, progress), 1  # the interpreter is slow on these
    else:
        network, probed = _in_bytes(graph, images, settings, progress), min(PROBED_IMAGES, len(images))
    return network._replace(errors=checked_errors(graph, network, batch_of(images, range(probed)), settings))


def _in_bytes(graph: FloatGraph, images: Images, settings: Settings, progress: bool) -> QuantizedNetwork:
    planner = NetworkPlanner(graph, calibrate(graph, images, progress, is_network=True), settings)
    lowering, _ = planner.lowered(progress)

    @cache
    def fake() -> FloatGraph:
        """Rounded again: without VNNI, the runtimes that are given this graph saturate on pairs of large weights."""
        paired, scales = planner.lowered(progress, paired=True)
        return fake_quantized(graph, paired.plan, scales, planner.term_roundings())

    return QuantizedNetwork(lowering.finish(), fake, describe_plan(graph, lowering.plan), {})


def _like_a_head(graph: FloatGraph, settings: Settings) -> QuantizedNetwork:
    """Without calibration, each input takes a scale for each image, and hidden values are wide."""
    planner = Planner(graph, None, settings, SquaredError())
    integer = lower(graph, plan := planner.plan())
    fake, errors = partial(head_fake.fake_quantized, planner, plan), head_check.checked_errors(planner, plan, integer)
    return QuantizedNetwork(integer, fake, describe_plan(graph, plan), errors)
