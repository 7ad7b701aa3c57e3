"""Small ONNX models in text form: one or more for each op that is read."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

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
    (19, 'y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], auto_pad="VALID">(x)'),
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
    (13, resize('mode="linear"', (1, 1, 1.5, 0.5833333))),  # 12 times that is 7 in float32, but less in float64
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
    (18, "a = ReduceL2<noop_with_empty_axes=1>(x) y = ReduceSum<noop_with_empty_axes=1>(a)"),
    (9, "a, b = Split<axis=1, split=[3,5]>(x) y = Concat<axis=1>(b, a)"),
    (18, "a, b, c = Split<axis=1, num_outputs=3>(x) y = Concat<axis=-3>(c, a)"),
    (9, "y = Slice<starts=[1,-5], ends=[1000,-1], axes=[1,3]>(x)"),
    (
        13,
        ints("a", 1, -1) + ints("b", 2**62, -(2**62)) + ints("c", 2, 1) + ints("d", 2, -1) + "y = Slice(x, a, b, c, d)",
    ),
    (13, ints("a", -99) + ints("b", -200) + ints("c", 1) + ints("d", -1) + "y = Slice(x, a, b, c, d)"),
    (15, "y = CastLike(x, gain)"),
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
