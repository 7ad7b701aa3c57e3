"""Mutated ONNX files for fuzz.py. One that is accepted must compute what ONNX Runtime does."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import AttributeProto, helper, numpy_helper
from onnx_cases import NODES, write

from hcompile.compiler.frontend.network import run_float
from hcompile.compiler.frontend.onnx.convert import convert_onnx
from hcompile.compiler.frontend.onnx.file import OnnxFile
from hcompile.compiler.frontend.onnx.rules import RULES

INTEGERS = [0, 1, 2, 3] * 5 + [-1, -2] * 2 + [4, 5, 7, 8, 11, -4, -13, 100, 2**15, 2**31 - 1, 2**63 - 1, -(2**63)]
FLOATS = [0.5, 1, 2, 1.5, 0.7, 1.05, 3] * 2 + [0, -1, -0.5, 1e-3, 1e30, np.inf, -np.inf, np.nan]
MAPPINGS = "half_pixel pytorch_half_pixel half_pixel_symmetric align_corners asymmetric tf_half_pixel_for_nn"
WORDS = {
    "auto_pad": "NOTSET VALID SAME_UPPER SAME_LOWER",
    "mode": "nearest linear cubic constant reflect edge wrap DCR CRD",
    "coordinate_transformation_mode": f"{MAPPINGS} tf_crop_and_resize",
    "nearest_mode": "floor ceil round_prefer_floor round_prefer_ceil",
    "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    "approximate": "none tanh",
    "equation": "nchw,ck->nkhw nchw,ck nchw,ck->nhwk ...chw,ck->...khw nchw,ck->nc nchw,hk->nckw",
}
OTHER_OPS = ["If", "Shape", "Size", "Range", "ConstantOfShape", "NonZero", "Equal", "Loop", "RandomNormal", "OneHot"]


def attribute(graph, rng):
    """Any that the op has in some opset."""
    node = rng.choice([each for each in graph.node[1:] if each.op_type != "Constant"] or graph.node)
    if not onnx.defs.has(node.op_type) or not (known := onnx.defs.get_schema(node.op_type).attributes):
        return
    kinds = {name: int(each.type) for name, each in known.items()} | {each.name: each.type for each in node.attribute}
    name, own = rng.choice(sorted(kinds)), {each.name: each for each in node.attribute}
    values = {
        AttributeProto.INT: rng.choice([0, 1] if name.startswith(("ceil", "noop")) else INTEGERS),
        AttributeProto.INTS: rng.choices(INTEGERS, k=len(own[name].ints) if name in own else 2 + 2 * (name == "pads")),
        AttributeProto.FLOAT: float(rng.choice(FLOATS)),
        AttributeProto.STRING: rng.choice(WORDS.get(name, "none add").split()),
    }
    if name in own:
        node.attribute.remove(own[name])
    if rng.random() < 0.9:
        value = values.get(kinds[name], 0) if rng.random() < 0.97 else rng.choice(list(values.values()))
        node.attribute.append(helper.make_attribute(name, value if value != [] else 0))


def constant(graph, rng):
    inner = [each.t for node in graph.node for each in node.attribute if each.HasField("t")]
    tensor = rng.choice(inner or graph.initializer)
    values = numpy_helper.to_array(tensor).copy()
    if values.size:
        values.flat[rng.randrange(values.size)] = rng.choice(FLOATS if values.dtype.kind == "f" else INTEGERS)
    values = rng.choice([values] * 12 + [values[None], values.ravel()[1:], values.ravel()[:1].sum(), values > 0])
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(values), tensor.name))


def shape(graph, rng):
    axes = graph.input[0].type.tensor_type.shape.dim
    axes[rng.choice([0, 2, 3] + [2, 3] * 3)].dim_value = rng.choice([1, 2, 3, 4, 5, 7, 10, 16, 33])


def wiring(graph, rng):
    node, names = rng.choice(graph.node), [name for each in graph.node for name in (*each.input, *each.output)]
    match rng.randrange(6):
        case 0 | 1:
            node.op_type = rng.choice([*RULES, *OTHER_OPS])
        case 2 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*names, ""])
        case 3:
            rng.choice([node.input, node.output]).append(rng.choice([*names, "", "spare"]))
        case 4:
            graph.output.add(name=rng.choice(names))
        case _:
            graph.input[0].type.tensor_type.elem_type = rng.randrange(18)


def mutated_model(path, rng):
    opset, body = rng.choice(NODES)
    model = onnx.load(write(path, body, opset if rng.random() < 0.7 else rng.randrange(9, 24)))
    read = {name for node in model.graph.node for name in node.input}
    for unused in [each for each in model.graph.initializer if each.name not in read]:
        model.graph.initializer.remove(unused)
    for mutate in rng.choices([attribute, constant, shape, wiring], [4, 2, 2, 2], k=rng.choice([1, 1, 2, 3])):
        mutate(model.graph, rng)
    return model.SerializeToString()


def read_and_compare(content):
    """On inputs of both signs, and at every element: the reader's own check is more lenient."""
    Path("model.onnx").write_bytes(content)
    network = convert_onnx(file := OnnxFile(Path("model.onnx")))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(file.model.SerializeToString(), options)  # without unused nodes
    (spec,) = (network.specs[op.name] for op in network.graph.inputs.values())
    images = spec.batch if isinstance(spec.batch, int) else 1
    x = np.random.default_rng(1).normal(0, 2, (images, *spec.shape[1:])).astype(spec.dtype)
    for found, wanted in zip(run_float(network, x), session.run(None, {spec.name: x}), strict=True):
        is_finite = np.isfinite(wanted)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        found, wanted = found[is_finite].astype(float), wanted[is_finite].astype(float)
        np.testing.assert_allclose(found, wanted, rtol=1e-2, atol=1e-3 * np.abs(wanted).max(initial=1))
