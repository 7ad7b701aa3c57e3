"""ONNX files as exporters write them, read into float graphs and held against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from faults import refused_cheaply
from onnx import helper, numpy_helper, parser
from torch import nn

from hcompile.compiler import ir
from hcompile.compiler.frontend.onnx.convert import convert_onnx
from hcompile.compiler.frontend.onnx.file import OnnxFile
from hcompile.errors import InputError

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "first": (8, 3, 3, 3),
    "kernel": (6, 8, 3, 3),
    "even": (6, 8, 2, 4),
    "grouped": (8, 2, 3, 3),
    "up": (8, 3, 4, 4),
    "gain": (8,),
    "shift": (8,),
    "pair": (2,),
    "slopes": (8, 1, 1),
    "matrix": (8, 5),
    "grid": (1, 8, 9, 12),
}


def write(
    path, body, opset=13, inputs="float[1,3,9,12] image", outputs="y", first="x = Conv<pads=[1,1,1,1]>(image, first)"
):
    """`body` is in ONNX's own text form. It reads x, which is [1, 8, 9, 12], and any of WEIGHTS."""
    head = f'<ir_version: 9, opset_import: ["": {opset}, "other": 1]>'
    model = parser.parse_model(f"{head} model ({inputs}) => ({outputs}) {{ {first}\n {body} }}")
    for name, shape in WEIGHTS.items():
        weight = np.random.default_rng(len(name)).normal(0, 0.4, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    onnx.save(model, path)
    return path


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{','.join(map(str, values))}}}>()\n"


def floats(name, *values):
    shape = f"[{len(values)}]" * (len(values) > 1)
    return f"{name} = Constant<value = float{shape} {{{','.join(map(str, values))}}}>()\n"


def assert_reads(path, shapes=None, tolerance=1e-4):
    graph, specs = network = convert_onnx(OnnxFile(path), shapes)
    session = onnxruntime.InferenceSession(path)
    held = [specs[op.name] for op in graph.inputs.values()]
    inputs = [np.abs(RANDOM.normal(0, 40 if x.dtype == "uint8" else 1.5, x.shape)).astype(x.dtype) for x in held]
    wanted = session.run(None, {spec.name: x for spec, x in zip(held, inputs, strict=True)})
    maps = [spec.to_maps(x, op.grid) for spec, x, op in zip(held, inputs, graph.inputs.values(), strict=True)]
    assert [specs[name].name for name in graph.outputs] == [each.name for each in session.get_outputs()]
    for name, rows, expected in zip(graph.outputs, graph(maps), wanted, strict=True):
        found = specs[name].from_rows(rows)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1))
    return network


def resize(attributes, scales=(1, 1, 2, 2)):
    return floats("s", *scales) + f"y = Resize<{attributes}>(x, , s)"


def resize_to(attributes):
    return ints("s", 1, 8, 14, 7) + f"y = Resize<{attributes}>(x, , , s)"


ACTIVATIONS = "Relu Sigmoid Tanh Erf Abs Neg Softplus Softsign HardSwish Mish Elu Selu Celu LeakyRelu HardSigmoid Gelu"
NODES = [
    *((20, f"y = {name}(x)") for name in ACTIVATIONS.split()),
    (9, "y = Clip<min=0.0, max=0.6>(x)"),
    (13, floats("top", 0.6) + "y = Clip(x, , top)"),
    (9, "y = PRelu(x, slopes)"),
    (13, floats("two", 2) + "a = Pow(x, two) b = Sigmoid(x) c = Mul(x, b) y = Sum(a, b, c)"),
    (13, "a = Max(x, slopes) b = Neg(x) y = Min(a, b)"),
    (13, floats("zero", 0) + "a = Greater(x, zero) b = Tanh(x) y = Where(a, x, b)"),
    (13, "a = Mul(x, grid) y = Sub(grid, a)"),
    (9, "y = Conv<strides=[2,1], dilations=[1,2], pads=[0,1,2,0]>(x, kernel)"),
    (11, 'y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, even)'),
    (11, 'y = Conv<auto_pad="SAME_LOWER">(x, even)'),
    (11, 'y = Conv<group=4, auto_pad="VALID">(x, grouped, shift)'),
    (11, "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, up)"),
    (11, "y = ConvTranspose<strides=[3,2], pads=[0,1,2,1], output_padding=[1,0]>(x, up)"),
    (11, 'y = ConvTranspose<strides=[2,3], auto_pad="SAME_UPPER">(x, up)'),
    (9, "y = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)"),
    (10, "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)"),
    (11, 'y = MaxPool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(x)'),
    (11, "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)"),
    (11, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)"),
    (11, 'y = AveragePool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_UPPER">(x)'),
    (11, "y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"),
    (9, "a = GlobalAveragePool(x) b = Sigmoid(a) y = Mul(x, b)"),
    (
        9,
        "a = GlobalMaxPool(x) b = Flatten(a) y = Gemm<alpha=0.5>(b, matrix, c)".replace(
            "a =", floats("c", 1) + "a =", 1
        ),
    ),
    (9, 'y = Pad<pads=[0,0,1,2,0,0,0,1], mode="reflect">(x)'),
    (13, ints("p", 0, 0, 1, 2, 0, 0, 0, 1) + "a = Pad(x, p) y = Conv(a, kernel)"),
    (18, ints("p", 1, 2) + ints("axes", -1) + 'y = Pad<mode="edge">(x, p, , axes)'),
    (9, floats("s", 1, 1, 2, 3) + "y = Upsample(x, s)"),
    (9, floats("s", 1, 1, 2, 2) + 'y = Upsample<mode="linear">(x, s)'),
    (10, floats("s", 1, 1, 0.5, 1.5) + "y = Resize(x, s)"),
    (13, resize('coordinate_transformation_mode="asymmetric", nearest_mode="floor"')),
    (13, resize('mode="nearest"', (1, 1, 1.7, 0.6))),
    (13, resize('mode="linear"', (1, 1, 1.5, 2))),
    (13, resize('mode="cubic"')),
    (13, resize_to('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"')),
    (13, resize_to('mode="linear", coordinate_transformation_mode="align_corners"')),
    (13, resize_to('mode="linear", coordinate_transformation_mode="asymmetric"')),
    (13, resize_to('coordinate_transformation_mode="align_corners", nearest_mode="round_prefer_ceil"')),
    (9, "v = Abs(gain) y = BatchNormalization(x, gain, shift, shift, v)"),
    (9, "y = InstanceNormalization(x, gain, shift)"),
    (21, "y = GroupNormalization<num_groups=2>(x, gain, shift)"),
    (
        11,
        ints("s", 0, 2, -1)
        + "a = Reshape(x, s) b = InstanceNormalization(a, pair, pair) t = Shape(x) y = Reshape(b, t)",
    ),
    (17, "a = Transpose<perm=[0,2,3,1]>(x) b = LayerNormalization(a, gain, shift) y = MatMul(b, matrix)"),
    (13, "y = LpNormalization<axis=1>(x)"),
    (11, "a = Transpose<perm=[0,2,3,1]>(x) y = Softmax<axis=3>(a)"),
    (11, ints("s", 1, 2, 4, -1) + "a = Reshape(x, s) b = Transpose<perm=[0,3,1,2]>(a) y = Softmax<axis=2>(b)"),
    (13, "y = Softmax<axis=1>(x)"),
    (13, "y = LogSoftmax<axis=1>(x)"),
    (11, "a = ReduceMean<axes=[2,3]>(x) y = Sub(x, a)"),
    (
        18,
        ints("axes", 1)
        + "a = ReduceMax(x, axes) b = ReduceMin(x, axes) c = ReduceSum(x, axes) y = Concat<axis=1>(a, b, c)",
    ),
    (9, "a, b = Split<axis=1, split=[3,5]>(x) y = Concat<axis=1>(b, a)"),
    (18, "a, b, c = Split<axis=1, num_outputs=3>(x) y = Concat<axis=-3>(c, a)"),
    (9, "y = Slice<starts=[1,-5], ends=[1000,-1], axes=[1,3]>(x)"),
    (
        13,
        ints("a", 1, -1) + ints("b", 2**62, -(2**62)) + ints("c", 2, 1) + ints("d", 2, -1) + "y = Slice(x, a, b, c, d)",
    ),
    (13, ints("index", 7, -8, 3) + "y = Gather<axis=1>(x, index)"),
    (11, "a = Unsqueeze<axes=[1,-1]>(x) y = Squeeze<axes=[-1]>(a)"),
    (13, ints("s", 1, 2, 1, 1) + "y = Tile(x, s)"),
    (13, "a = GlobalAveragePool(x) s = Shape(x) y = Expand(a, s)"),
    (11, "y = DepthToSpace<blocksize=2>(x)"),
    (11, 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    (13, "y = SpaceToDepth<blocksize=3>(x)"),
    (13, 'y = Einsum<equation="nchw,ck->nkhw">(x, matrix)'),
    (13, "a = Dropout(x) b = Cast<to=1>(a) y = Identity(b)"),
    (
        13,
        "s = Size(x) n = Constant<value = int64 {864}>() same = Equal(s, n) "
        "y = If(same) <then_branch = a () => (p) { p = Relu(x) }, else_branch = b () => (q) { q = Neg(x) }>",
    ),
]


@pytest.mark.parametrize(("opset", "body"), NODES, ids=lambda each: str(each)[-50:])
def test_each_op_is_read_as_onnx_runtime_runs_it(tmp_path, opset, body):
    assert_reads(write(tmp_path / "model.onnx", body, opset))


class Detector(nn.Module):
    """In the manner of YOLOv5, with its assignments to slices, its grids and its shape arithmetic."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(12, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.SiLU())
        self.down = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=4), nn.GroupNorm(2, 8), nn.Hardswish())
        self.heads = nn.ModuleList(nn.Conv2d(8, 14, 1) for _ in range(2))

    def forward(self, x):
        fine = self.stem(torch.cat([x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], 1))
        coarse = self.down(fine)
        levels = []
        for head, level in zip(self.heads, (fine + F.interpolate(coarse, fine.shape[2:]), coarse), strict=True):
            images, _, rows, columns = level.shape
            y = head(level).view(images, 2, 7, rows, columns).permute(0, 1, 3, 4, 2).contiguous().sigmoid()
            grid = torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy"), -1)
            y[..., :2] = (y[..., :2] * 2 - 0.5 + grid) * 8
            y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * torch.tensor([[3.0, 4], [9, 7]]).view(1, 2, 1, 1, 2)
            levels.append(y.view(images, -1, 7))
        return torch.cat(levels, 1), coarse


def export(path, **options):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(Detector().eval(), (torch.rand(1, 3, 16, 24),), path, input_names=["in.1"], **options)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"opset_version": 11, "keep_initializers_as_inputs": True, "do_constant_folding": False},
        {"opset_version": 17, "dynamic_axes": {"in.1": {0: "batch", 2: "height", 3: "width"}}},
        {"dynamo": True, "external_data": True, "verbose": False},
    ],
)
def test_a_detector_is_read_as_torch_exports_it(tmp_path, options):
    path = export(tmp_path / "model.onnx", **{"dynamo": False} | options)
    is_open = "dynamic_axes" in options
    graph, specs = assert_reads(path, {0: (1, 3, 32, 20)} if is_open else None)
    assert specs[graph.input.name][:2] == ("in.1", (1, 3, 32, 20) if is_open else (1, 3, 16, 24))
    assert specs[graph.input.name].batch == ("batch" if is_open else 1)
    assert [op.groups for op in graph.ops if isinstance(op, ir.Conv)] == [1, 4]


def test_fastestdet_is_read_whole(shared):
    graph, specs = assert_reads(shared / "models/FastestDet.onnx", tolerance=1e-3)
    assert [spec.shape for spec in specs.values()] == [(1, 3, 352, 352), (1, 85, 22, 22)]
    assert sum(isinstance(op, ir.Conv | ir.Dense) for op in graph.ops) == 70


@pytest.mark.parametrize(
    ("inputs", "first"),
    [
        ("uint8[N,9,12,3] image", "a = Cast<to=1>(image) b = Transpose<perm=[0,3,1,2]>(a) x = Conv(b, first)"),
        ("float[1,9,12,3] image", "b = Transpose<perm=[0,3,1,2]>(image) x = Conv(b, first)"),
        ("float16[1,3,9,12] image", "a = Cast<to=1>(image) x = Conv(a, first)"),
        ("float[1,3,9,12] image, float[1,8,7,10] other", "a = Conv(image, first) x = Add(a, other)"),
    ],
)
def test_inputs_keep_their_layout_and_type(tmp_path, inputs, first):
    graph, _ = assert_reads(write(tmp_path / "model.onnx", "y = Relu(x)", inputs=inputs, first=first))
    assert (graph.input.grid, graph.input.channels, graph.input.is_pixels) == ((9, 12), 3, "uint8" in inputs)


def test_a_fixed_batch_is_kept_and_any_number_of_images_runs(tmp_path):
    file = OnnxFile(
        write(tmp_path / "model.onnx", "y = Relu(x)", inputs="float[2,3,9,12] image", outputs="float[2,8,9,12] y")
    )
    graph, specs = convert_onnx(file)
    assert [(spec.batch, spec.shape[0]) for spec in specs.values()] == [(2, 1), (2, 1)]
    x = RANDOM.random((3, 3, 9, 12), np.float32)
    np.testing.assert_allclose(specs["y"].from_rows(graph(x)[0]), file(x)[0], atol=1e-5)


def test_weights_in_a_side_file_count_in_the_hash_and_must_lie_beside_the_model(tmp_path):
    path = write(tmp_path / "model.onnx", "y = Relu(x)")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_reads(path)
    before = OnnxFile(path).origin
    (tmp_path / "weights").write_bytes(bytes(4) + (tmp_path / "weights").read_bytes()[4:])
    after = OnnxFile(path).origin
    assert after.sha256 != before.sha256 and after.nonzero == before.nonzero - 1
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside"):
        OnnxFile(tmp_path / "inner/model.onnx")
    (tmp_path / "weights").unlink()
    with pytest.raises(InputError, match="weights"):
        OnnxFile(path)


def test_a_model_that_chooses_boxes_compiles_up_to_the_tensors_that_the_message_asks_for(tmp_path):
    body = "scores = Sigmoid(x)" + ints("k", 2) + "y, index = TopK(scores, k)"
    path = write(tmp_path / "model.onnx", body)
    with pytest.raises(InputError, match=r"TopK at TopK_1: .*name the tensors before it with --outputs"):
        convert_onnx(OnnxFile(path))
    graph, specs = convert_onnx(OnnxFile(path, ["scores", "x"]))
    assert [specs[name].name for name in graph.outputs] == ["scores", "x"]
    with pytest.raises(InputError, match="no tensor score for --outputs; did you mean scores"):
        OnnxFile(path, ["score"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"body": "y = other.Mystery(x)"}, "domain other"),
        ({"body": "y = LRN<size=3>(x)"}, "LRN at LRN_1: it is unsupported"),
        ({"body": floats("s", 0.1) + "y = QuantizeLinear(x, s)"}, "quantized already"),
        ({"body": "y = Cast<to=7>(x)"}, "integers"),
        ({"body": "y = Relu(gain)"}, "y does not depend on its input"),
        ({"body": "y = Add(x, nowhere)"}, "nowhere"),
        ({"body": "y = Add(x, gain)"}, "Add at Add_1"),
        ({"body": ints("s", 2**20, 2**20) + "a = ConstantOfShape(s) b = ReduceSum(a) y = Add(x, b)"}, "may have"),
        ({"body": ints("s", 1, 1, 2**20, 2**10) + "y = Tile(x, s)"}, "may have"),
        ({"body": floats("s", 1, 1, 1e9, 1) + "y = Resize(x, , s)"}, "may have"),
        ({"opset": 7}, "its opset is 7"),
        ({"inputs": "int64[1,3,9,12] image"}, "image is int64"),
        ({"inputs": "float[1,3,H,W] image"}, "is open"),
        ({"inputs": "float[1,3,90000,90000] image"}, "too large"),
    ],
)
def test_what_cannot_be_read_is_refused_by_cause(tmp_path, change, message):
    path = write(tmp_path / "model.onnx", **{"body": "y = Relu(x)"} | change)
    with refused_cheaply(message):
        convert_onnx(OnnxFile(path))


def test_functions_are_written_out_unless_that_would_never_end(tmp_path):
    def nested(depth):
        model = onnx.load(write(tmp_path / "model.onnx", f"y = other.F{depth}(x)"))
        for k in range(depth + 1):
            op, domain = (f"F{k - 1}", "other") if k else ("Tanh", "")
            nodes = [helper.make_node(op, [a], [b], domain=domain) for a, b in ("ab", "bc")]
            model.functions.append(helper.make_function("other", f"F{k}", ["a"], ["c"], nodes, model.opset_import))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    assert_reads(nested(1))
    with refused_cheaply("more than 50,000 nodes"):
        OnnxFile(nested(40))


def test_damaged_files_are_refused_or_read(tmp_path):
    body = ints("s", 1, 2, 4, -1) + "a = MaxPool<kernel_shape=[2,2]>(x) b = Reshape(a, s) y = Softmax<axis=2>(b)"
    model = onnx.load(write(tmp_path / "model.onnx", body))
    del model.graph.initializer[1:]
    content, random, refused = np.frombuffer(model.SerializeToString(), np.uint8), np.random.default_rng(0), 0
    structure = np.r_[:300, len(content) - 100 : len(content)]
    for _ in range(150):
        damaged = content.copy()
        damaged[random.choice(structure)] = random.choice([0, 1, 2, 7, 99, 255])
        (tmp_path / "model.onnx").write_bytes(damaged.tobytes())
        try:
            convert_onnx(OnnxFile(tmp_path / "model.onnx"))
        except InputError:
            refused += 1
    assert refused > 75
