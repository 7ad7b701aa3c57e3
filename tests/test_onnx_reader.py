"""ONNX files as exporters write them, read into float graphs and held against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from faults import refused_cheaply
from onnx import helper
from onnx_cases import NODES, floats, ints, resize, write
from torch import nn

from hcompile.compiler import ir
from hcompile.compiler.frontend.network import run_float
from hcompile.compiler.frontend.onnx.convert import convert_onnx
from hcompile.compiler.frontend.onnx.file import OnnxFile
from hcompile.errors import InputError


def assert_reads(path, shapes=None, tolerance=1e-4):
    graph, specs = network = convert_onnx(OnnxFile(path), shapes)
    session = onnxruntime.InferenceSession(path)
    held = [specs[op.name] for op in graph.inputs.values()]
    random = np.random.default_rng(0)
    inputs = [np.abs(random.normal(0, 40 if x.dtype == "uint8" else 1.5, x.shape)).astype(x.dtype) for x in held]
    wanted = session.run(None, {spec.name: x for spec, x in zip(held, inputs, strict=True)})
    maps = [spec.to_maps(x, op.grid) for spec, x, op in zip(held, inputs, graph.inputs.values(), strict=True)]
    assert [specs[name].name for name in graph.outputs] == [each.name for each in session.get_outputs()]
    for name, rows, expected in zip(graph.outputs, graph(maps), wanted, strict=True):
        found = specs[name].from_rows(rows)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1))
    return network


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
    x = np.random.default_rng(0).random((3, 3, 9, 12), np.float32)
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
        ({"body": "y = Conv(x, , x)"}, "Conv at Conv_2: .*input 1 is marked single but has an empty string"),
        ({"body": "y = MaxPool<kernel_shape=[2,2], auto_pad=1>(x)"}, "Mismatched attribute type"),
        ({"body": "y = Relu(a) a = Neg(x)"}, "it reads a, which is no input"),
        ({"body": ints("n", 1) + "y = CastLike(x, n)", "opset": 15}, "integers"),
        ({"body": "y = AveragePool<kernel_shape=[3,3], pads=[30000,30000,0,0]>(x)"}, "may have"),
        ({"body": resize('mode="linear", coordinate_transformation_mode="asymmetric"', (1, 1, 1.5, 2))}, "no whole"),
        (
            {"body": resize('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', (1, 1, 1, 0.1))},
            "to 1",
        ),
        ({"inputs": "uint8[1,3,9,12] image", "first": "x = Div(image, image)", "opset": 14}, "divides integers"),
        ({"body": ints("a", 3) + ints("b", 1) + "y = Slice(x, a, a, b)"}, "empty"),
        ({"body": resize('mode="linear"', (1, 1, 1.05, 2))}, "no whole size"),
        ({"body": "a, y = Split<axis=1, num_outputs=1>(x)", "opset": 18}, "num_outputs is 1"),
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


def test_an_output_that_is_not_floats_is_refused(tmp_path):
    path = write(tmp_path / "model.onnx", floats("c", 0) + "y = Less(x, c)", outputs="bool[1,8,9,12] y, x")
    with pytest.raises(InputError, match="y is bool, not floats; leave it out with --outputs"):
        convert_onnx(OnnxFile(path))
    assert list(convert_onnx(OnnxFile(path, ["x"])).graph.outputs) == ["x"]


@pytest.mark.parametrize(("code", "dtype"), [(10, np.float16), (11, np.float64)])
def test_an_output_keeps_a_type_that_the_file_does_not_declare(tmp_path, code, dtype):
    path = write(tmp_path / "model.onnx", f"a = Cast<to={code}>(x) y = Cast<to=1>(a)")
    (found,) = run_float(convert_onnx(OnnxFile(path, ["a"])), np.ones((1, 3, 9, 12), np.float32))
    assert found.dtype == dtype


def test_many_constants_are_refused_though_each_is_small_enough(tmp_path, monkeypatch):
    monkeypatch.setattr("hcompile.compiler.frontend.onnx.recording.MAX_HELD", 1 << 20)
    computed = ints("s", 2**16) + "a0 = ConstantOfShape(s)" + "".join(f" a{k + 1} = Neg(a{k})" for k in range(5))
    copied = "a0 = Relu(x)" + "".join(f" a{k + 1} = Add(a{k}, grid)" for k in range(400))
    for body in (f"{computed} b = ReduceSum(a5) y = Add(x, b)", f"{copied} y = Relu(a400)"):
        with refused_cheaply("constants come to more than 1 MiB"):
            convert_onnx(OnnxFile(write(tmp_path / "model.onnx", body)))


def test_a_side_file_counts_by_what_would_be_read_of_it(tmp_path):
    model = onnx.load(write(tmp_path / "model.onnx", "y = Relu(x)"))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2 << 30)
    with refused_cheaply("with its side files, it is larger than"):
        OnnxFile(tmp_path / "model.onnx")


def test_a_node_that_no_output_needs_never_runs_and_an_output_named_twice_is_given_once(tmp_path):
    body = ints("s", 2**20, 2**20) + "unused = Expand(image, s) y = Relu(x)"
    graph, _ = convert_onnx(OnnxFile(write(tmp_path / "model.onnx", body, outputs="y, y, x")))
    assert list(graph.outputs) == ["y", "x"]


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
