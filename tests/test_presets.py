"""Each preset against its family's own code, or against the same steps written out with loops."""

import math
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import hcompile
from hcompile import InputError
from hcompile.cli.options import make_parser
from hcompile.compiler.ir.host import TensorSpec
from hcompile.runtime.decode import make_decoder
from hcompile.runtime.descriptions import Preprocessing
from hcompile.runtime.preprocess import preprocess
from hcompile.runtime.preset_fitting import Returned, fit_preset
from hcompile.runtime.presets import PRESETS
from hcompile.settings import parse_settings

FRAME, CLASSES = (96, 64), 3
GRIDS = {8: (8, 12), 16: (4, 6), 32: (2, 3)}
CELLS = [(stride, y, x) for stride, (rows, columns) in GRIDS.items() for y in range(rows) for x in range(columns)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def decoder_of(name, outputs, /, channels_first=True, **given):
    settings = parse_settings(PRESETS[name].settings | given)
    returned = [Returned(TensorSpec(key, (1, *y.shape), channels_first), [], y) for key, y in outputs.items()]
    decoding = fit_preset(PRESETS[name], settings, returned, FRAME, [])
    assert decoding.fits([y.size for y in outputs.values()])
    return make_decoder(msgspec.structs.asdict(settings), msgspec.to_builtins(decoding))


def assert_reads(decoder, outputs, boxes, scores):
    found, coded = decoder.read(list(outputs.values()))
    np.testing.assert_allclose(found, scores, atol=1e-6)
    np.testing.assert_allclose(decoder.corners(coded, np.arange(len(coded))), boxes, rtol=1e-5, atol=1e-3)


def centred(x, y, width, height):
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def plain_nms(boxes, scores, classes, limit):
    """As torchvision's batched_nms, whose compiled form need not be installed."""
    from torchvision.ops import box_iou

    beats, kept = (box_iou(boxes, boxes) > limit) & (classes[:, None] == classes), []
    for k in scores.argsort(descending=True, stable=True).tolist():
        kept += [k] * (not beats[k, kept].any())
    return torch.tensor(kept)


def test_the_option_lists_every_preset():
    assert ", ".join(PRESETS) in make_parser("compile").options["decoder"].help


@pytest.mark.parametrize("has_centerness", [True, False])
@pytest.mark.parametrize(("form", "units"), [("logs", "pixels"), ("distances", "strides")])
@pytest.mark.parametrize("layout", ["maps", "channels last", "flat"])
def test_fcos(layout, form, units, has_centerness):
    widths = {"box": 4, "cls": CLASSES} | ({"ctr": 1} if has_centerness else {})
    maps = {name: {stride: normal(width, *grid) for stride, grid in GRIDS.items()} for name, width in widths.items()}
    outputs = {f"{name}{stride}": y for name, levels in maps.items() for stride, y in levels.items()}
    if layout == "channels last":
        outputs = {name: y.transpose(1, 2, 0) for name, y in outputs.items()}
    if layout == "flat":
        outputs = {name: np.array([levels[s][:, y, x] for s, y, x in CELLS]) for name, levels in maps.items()}
    boxes, scores = [], []
    for stride, y, x in CELLS:
        sides = (
            np.exp(maps["box"][stride][:, y, x]) if form == "logs" else maps["box"][stride][:, y, x].clip(0) * stride
        )
        boxes.append((np.array([x, y, x, y]) + 0.5) * stride + sides * [-1, -1, 1, 1])
        centerness = sigmoid(maps["ctr"][stride][0, y, x]) if has_centerness else 1
        scores.append(sigmoid(maps["cls"][stride][:, y, x]) * centerness)
    assert_reads(decoder_of("fcos", outputs, layout == "maps", box_form=form, box_units=units), outputs, boxes, scores)


@pytest.mark.parametrize("form", ["maps", "anchors first", "after a sigmoid", "coarsest first", "own anchors"])
def test_yolov5_with_anchors(form):
    anchors = {
        8: [(10, 13), (16, 30), (33, 23)],
        16: [(30, 61), (62, 45), (59, 119)],
        32: [(116, 90), (156, 198), (373, 326)],
    }
    given = {}
    if form == "own anchors":
        anchors, given = {s: [(s, 2), (3, s)] for s in GRIDS}, {"anchors": "8x2, 3x8/16x2,3X16/32x2,3x32"}
    strides = sorted(GRIDS, reverse=form == "coarsest first")
    raw = {stride: normal(len(anchors[8]), 5 + CLASSES, *GRIDS[stride]) for stride in strides}
    outputs = {
        str(s): y.transpose(0, 2, 3, 1) if form == "anchors first" else y.reshape(-1, *GRIDS[s]) for s, y in raw.items()
    }
    outputs = {name: sigmoid(y) if form == "after a sigmoid" else y for name, y in outputs.items()}
    boxes, scores = [], []
    for stride, y, x in sorted(CELLS, key=lambda cell: strides.index(cell[0])):
        for (width, height), t in zip(anchors[stride], sigmoid(raw[stride][..., y, x]), strict=True):
            centre = (2 * t[0] - 0.5 + x) * stride, (2 * t[1] - 0.5 + y) * stride
            boxes.append(centred(*centre, (2 * t[2]) ** 2 * width, (2 * t[3]) ** 2 * height))
            scores.append(t[4] * t[5:])
    assert_reads(decoder_of("yolov5-raw", outputs, **given), outputs, boxes, scores)


def test_yolox_keeps_one_class_a_location():
    rows = normal(len(CELLS), 5 + CLASSES)
    rows[:, 4:] = sigmoid(rows[:, 4:])
    boxes = [
        centred((t[0] + x) * s, (t[1] + y) * s, *np.exp(t[2:4]) * s) for (s, y, x), t in zip(CELLS, rows, strict=True)
    ]
    decoder = decoder_of("yolox", {"output": rows}, nms_iou=1, max_detections=999, score_threshold=0)
    assert_reads(decoder, {"output": rows}, boxes, rows[:, 4:5] * rows[:, 5:])
    assert set(decoder.decode([rows], FRAME)[:, 4]) <= set((rows[:, 4:5] * rows[:, 5:]).max(axis=1))


@pytest.mark.parametrize("unit", [(1, 1), FRAME], ids=["pixels", "shares"])
@pytest.mark.parametrize("name", ["yolov5", "yolov8", "corners"])
def test_boxes_that_the_model_has_decoded(name, unit):
    places = np.float32([((x + 0.5) * s, (y + 0.5) * s, s, 2 * s) for s, y, x in CELLS])
    boxes, scores = np.float32([centred(*each) for each in places]), sigmoid(normal(len(CELLS), CLASSES))
    objectness, unit = sigmoid(normal(len(CELLS), 1)), np.float32(unit * 2)
    outputs = {
        "yolov5": {"output": np.hstack([places / unit, objectness, scores]), "raw": normal(3, 8, 12, 8)},
        "yolov8": {"output0": np.hstack([places / unit, scores]).T},
        "corners": {"scores": scores, "boxes": boxes / unit},
    }[name]
    assert_reads(decoder_of(name, outputs, False), outputs, boxes, scores * objectness if name == "yolov5" else scores)


@pytest.mark.parametrize("has_offsets", [True, False])
def test_centernet_keeps_its_peaks(has_offsets):
    outputs = {"reg": normal(2, 16, 24) / 4, "hm": normal(CLASSES, 16, 24), "wh": 2 + abs(normal(2, 16, 24, seed=1))}
    heat = torch.tensor(outputs["hm"]).sigmoid()
    peaks = heat * (nn.functional.max_pool2d(heat, 3, 1, 1) == heat)
    wanted = []
    for score, at in zip(*peaks.flatten().topk(100), strict=True):
        kind, y, x = np.unravel_index(int(at), heat.shape)
        shift = outputs["reg"][:, y, x] if has_offsets else (0.5, 0.5)
        box = np.multiply(centred(x + shift[0], y + shift[1], *outputs["wh"][:, y, x]), 4)
        wanted.append([*box.clip(0, FRAME * 2), score, kind])
    outputs = {name: y for name, y in outputs.items() if has_offsets or name != "reg"}
    np.testing.assert_allclose(decoder_of("centernet", outputs).decode([*outputs.values()], FRAME), wanted, atol=1e-4)


def test_fastestdet_is_stretched_back_and_not_clipped():
    maps = normal(5 + CLASSES, 4, 6)
    maps[0], maps[5:] = sigmoid(maps[0]), np.exp(maps[5:]) / np.exp(maps[5:]).sum(axis=0)
    wanted = []
    for y, x in np.ndindex(4, 6):
        t = maps[:, y, x]
        box = centred((x + math.tanh(t[1])) / 6, (y + math.tanh(t[2])) / 4, *sigmoid(t[3:5]))
        wanted.append([*np.multiply(box, [50, 300] * 2), t[0] ** 0.6 * t[5:].max() ** 0.4, t[5:].argmax()])
    found = decoder_of("fastestdet", {"758": maps}, nms_iou=1).decode([maps], (50, 300))
    np.testing.assert_allclose(found, sorted(wanted, key=lambda row: -row[4]), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "outputs", "given", "message"),
    [
        ("fcos", {"a": (3, 8, 12), "b": (4, 8, 12)}, {}, "--box-form logs or --box-form distances"),
        ("fcos", {"a": (4, 8, 12), "b": (4, 8, 12)}, {"box_form": "logs"}, "list them with --outputs"),
        ("centernet", {"0": (3, 8, 12), "1": (2, 8, 12), "2": (2, 8, 12)}, {}, "order classes, sizes, offsets"),
        ("fastestdet", {"raw": (8, 4, 6)}, {}, "would be probabilities"),
        ("fastestdet", {"few": (5, 4, 6)}, {}, r"needs objectness \(1\), boxes \(4\), classes \(K\)"),
        ("yolov5", {"not decoded": (126, 8)}, {}, "has not decoded them"),
        ("yolov5-raw", {"map": (24, 16, 24)}, {}, "no usual anchors for its stride of 4"),
        ("yolov5-raw", {"map": (24, 8, 12)}, {"anchors": "1x2/3x4"}, "it has 1 levels"),
        ("yolov5-raw", {"map": (24, 8, 12)}, {"anchors": "1,2,3,4"}, "must look like"),
        ("yolov8-raw", {"8": (67, 8, 12), "16": (68, 4, 6)}, {}, "levels differ"),
        ("retinanet", {"cls": (96 * 2, 3), "box": (96 * 2, 4)}, {}, "give its own --anchors"),
    ],
)
def test_a_preset_that_does_not_fit_is_refused(name, outputs, given, message):
    with pytest.raises(InputError, match=message):
        decoder_of(name, {key: normal(*shape) for key, shape in outputs.items()}, name != "retinanet", **given)


def test_the_order_of_outputs_settles_what_widths_do_not():
    outputs = {"b": normal(4, 8, 12), "a": normal(4, 8, 12, seed=1)}
    scores, _ = decoder_of("fcos", outputs, box_form="logs", outputs="b,a").read([*outputs.values()])
    np.testing.assert_allclose(scores, sigmoid(outputs["b"]).reshape(4, -1).T, atol=1e-6)


def test_preprocessing_pads_reorders_and_normalises():
    steps = Preprocessing(
        size=(8, 8),
        letterbox="center",
        fill=114,
        channel_order="bgr",
        pixel_scale=2,
        mean=(1, 2, 3),
        deviation=(4,),
        channels_first=True,
        dtype="float32",
    )
    found = preprocess(Image.new("RGB", (40, 20), (10, 20, 30)), msgspec.structs.asdict(steps))
    assert found[:, 4, 0].tolist() == [3.5, 2, 0.5] and found[:, 1, 0].tolist() == [14, 13.75, 13.5]
    assert (found[0, :, 3] == 3.5).tolist() == [False] * 2 + [True] * 4 + [False] * 2


def pyramid(count, seed):
    return [torch.tensor(normal(count, 32, *grid, seed=seed)) for grid in GRIDS.values()]


def compiled_like(head, decoder, tmp_path, **settings):
    """The loaded model, and features on which its outputs are close to the head's."""
    features = pyramid(2, 1)
    with hcompile.load(
        hcompile.compile_head(head, "onnx-int8", tmp_path, calib=pyramid(24, 0), decoder=decoder, **settings).folder
    ) as model:
        found = model(features)
        assert all(len(rows) for rows in model.detect(features, [FRAME] * 2))
    with torch.no_grad():
        wanted = torch.utils._pytree.tree_leaves(head(list(features)))
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape and np.sqrt(np.mean((ours - theirs.numpy()) ** 2)) < 0.06 * theirs.std()
    return model.decoder, features, wanted


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchvision-fcos", "retinanet"])
def test_torchvisions_heads_compile_unchanged_and_decode_as_its_own_code_does(name, tmp_path, monkeypatch):
    detection = pytest.importorskip("torchvision.models.detection")
    monkeypatch.setattr("torchvision.ops.boxes.batched_nms", plain_nms)
    torch.manual_seed(0)
    backbone, anchors = SimpleNamespace(out_channels=32), detection.anchor_utils.AnchorGenerator
    if name == "retinanet":
        sizes = detection.retinanet._default_anchorgen().sizes[:3]
        whole = detection.RetinaNet(backbone, CLASSES, anchor_generator=anchors(sizes, [(0.5, 1.0, 2.0)] * 3))
    else:
        whole = detection.FCOS(backbone, CLASSES, anchor_generator=anchors([(8,), (16,), (32,)], [(1.0,)] * 3))
    for layer in whole.head.eval().modules():
        if isinstance(layer, nn.Conv2d):  # as they start, its outputs are all but constant
            nn.init.normal_(layer.weight, std=0.08 if layer.out_channels == 32 else 0.03)
            nn.init.constant_(layer.bias, 1 if layer.out_channels == 4 else -0.1)
    decoder, features, outputs = compiled_like(whole.head, name, tmp_path)
    counts = [math.prod(grid) * len(outputs[0][0]) // len(CELLS) for grid in GRIDS.values()]
    images = detection.image_list.ImageList(torch.zeros(2, 3, *FRAME[::-1]), [FRAME[::-1]] * 2)
    by_level = {key: list(y.detach().split(counts, dim=1)) for key, y in whole.head(features).items()}
    placed = [list(each.split(counts)) for each in whole.anchor_generator(images, features)]
    for k, own in enumerate(whole.postprocess_detections(by_level, placed, images.image_sizes)):
        wanted = torch.column_stack([own["boxes"], own["scores"], own["labels"]]).numpy()
        wanted = wanted[(wanted[:, 2:4] > wanted[:, :2]).all(axis=1)]  # it keeps boxes with no area too
        found = decoder.decode([y[k].numpy() for y in outputs], FRAME)
        assert len(wanted) > 50
        np.testing.assert_allclose(found[: len(wanted)], wanted, atol=1e-3)


class YoloHead(nn.Module):
    """Returns the boxes that it decodes from distributions over 16 distances, and then its raw maps."""

    def __init__(self):
        super().__init__()

        def branches(width):
            def block():
                return nn.Conv2d(32, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()

            return nn.ModuleList(nn.Sequential(*block(), nn.Conv2d(16, width, 1)) for _ in GRIDS)

        self.sides, self.classes, self.expectation = branches(64), branches(CLASSES), nn.Conv2d(16, 1, 1, bias=False)
        self.expectation.weight.data[:] = torch.arange(16.0).view(1, 16, 1, 1)
        for branch in (*self.sides, *self.classes):
            branch[-1].weight.data *= 8
        self.register_buffer("points", torch.tensor([(x + 0.5, y + 0.5) for _, y, x in CELLS]).T)
        self.register_buffer("strides", torch.tensor([[float(stride) for stride, _, _ in CELLS]]))

    def forward(self, x):
        for k in range(len(GRIDS)):
            x[k] = torch.cat([self.sides[k](x[k]), self.classes[k](x[k])], 1)
        bins, classes = torch.cat([each.flatten(2) for each in x], 2).split([64, CLASSES], 1)
        before, after = self.expectation(bins.unflatten(1, (4, 16)).transpose(1, 2).softmax(1))[:, 0].chunk(2, 1)
        boxes = torch.cat([self.points + (after - before) / 2, before + after], 1) * self.strides
        return torch.cat([boxes, classes.sigmoid()], 1), x


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8", "yolov8-raw"])
def test_a_head_in_the_manner_of_yolov8_decodes_to_its_own_boxes(name, tmp_path):
    pytest.importorskip("torchvision")
    torch.manual_seed(0)
    decoder, _, outputs = compiled_like(YoloHead().eval(), name, tmp_path)
    own = outputs[0][0].T
    boxes = torch.stack(centred(*own[:, :4].T), 1).repeat_interleave(CLASSES, 0)
    scores, classes = own[:, 4:].flatten(), torch.arange(CLASSES).repeat(len(own))
    kept = [k for k in plain_nms(boxes, scores, classes, 0.7).tolist() if scores[k] > 0.001][:300]
    wanted = np.column_stack([boxes[kept].numpy().clip(0, FRAME * 2), scores[kept], classes[kept]])
    np.testing.assert_allclose(decoder.decode([y[0].numpy() for y in outputs], FRAME), wanted, atol=1e-3)
