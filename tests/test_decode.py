import math
import runpy

import numpy as np
import pytest
from parity_cases import decoder_for
from PIL import Image
from reference import features_like_a_backbone

import hcompile
from hcompile.runtime.preprocess import letterboxed


def plain_decode(classes, boxes, centerness, size, grid, bands, settings):
    """Loops and Python floats."""
    frame = grid[1] * settings["stride"], grid[0] * settings["stride"]
    zoom = min(frame[0] / size[0], frame[1] / size[1])
    shift = [(frame[k] - zoom * size[k]) / 2 * (settings["letterbox"] == "center") for k in (0, 1)]
    cells = [(b, y, x) for b in range(bands) for y in range(grid[0] // 2**b) for x in range(grid[1] // 2**b)]
    candidates = []
    for at, (band, y, x) in enumerate(cells):
        stride = settings["stride"] * 2**band
        unit = stride if settings["box_units"] == "strides" else 1
        sides = [
            math.exp(min(max(x, -10), 10)) if settings["box_form"] != "distances" else x for x in boxes[at].tolist()
        ]
        left, top, right, bottom = (unit * max(side, 0) for side in sides)
        x, y = (x + 0.5) * stride, (y + 0.5) * stride
        corners = (x - left, y - top, x + right, y + bottom)
        box = [min(max((each - shift[k % 2]) / zoom, 0), size[k % 2]) for k, each in enumerate(corners)]
        for kind, logit in enumerate(classes[at].tolist()):
            score = 1 / (1 + math.exp(-logit)) / (1 + math.exp(-float(centerness[at])))
            if score > settings["score_threshold"]:
                candidates.append([*box, score, kind])

    def area(x1, y1, x2, y2):
        return max(x2 - x1, 0) * max(y2 - y1, 0)

    def iou(a, b):
        both = area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
        return both / (area(*a[:4]) + area(*b[:4]) - both)

    kept = []
    for row in sorted(candidates, key=lambda row: -row[4])[: settings["max_candidates"]]:
        if area(*row[:4]) and all(other[5] != row[5] or iou(row, other) <= settings["nms_iou"] for other in kept):
            kept.append(row)
    return np.reshape(kept[: settings["max_detections"]], (-1, 6))


@pytest.mark.parametrize("seed", range(24))
def test_equals_a_plain_decoder_with_a_plain_nms(seed):
    random = np.random.default_rng(seed)
    grid, bands, size = tuple(random.integers(4, 16, 2).tolist()), seed % 3 + 1, random.integers(20, 900, 2).tolist()
    choices = {
        "stride": (8, 16),
        "letterbox": ("top-left", "center"),
        "box_units": ("pixels", "strides"),
        "score_threshold": (0, 0.05, 0.4),
        "max_candidates": (30, 1000),
        "nms_iou": (0.1, 0.5, 0.8),
        "max_detections": (7, 100, 900),
        "box_form": (None, "logs", "distances"),
    }
    settings = {name: options[random.integers(len(options))] for name, options in choices.items()}
    decoder = decoder_for(grid, bands, **settings)
    count, reach = len(decoder.centres), 3 if settings["box_units"] == "pixels" else 0.5
    classes = random.normal(-1, 2, (count, 4)).astype(np.float32)
    centerness = random.normal(0, 1, count).astype(np.float32)
    if seed % 2:  # as after coarse quantizing, when many scores tie
        classes, centerness = classes.round(), np.ones_like(centerness)
    boxes = random.normal(reach, 0.5, (count, 4)).astype(np.float32)
    wanted = plain_decode(classes, boxes, centerness, size, grid, bands, settings)
    assert len(wanted)
    np.testing.assert_allclose(decoder(classes, boxes, centerness, *size), wanted, atol=2e-3, rtol=1e-5)


def test_equals_the_expected_detections_of_every_real_head(shared):
    files = sorted(shared.glob("heads/expected/*/*.npz"))
    assert len(files) == 13
    for file in files:
        expected, side = np.load(file), 40 if file.parent.name == "base" else 32
        decoder = decoder_for((side, side), 1 if file.stem == "prototype" else 3)
        found = decoder(*(expected[name][0] for name in ("class_logits", "box_logs", "centerness_logits")), 640, 426)
        np.testing.assert_allclose(found, expected["detections"], atol=1e-3, err_msg=str(file))


def test_150_tied_boxes_are_capped_in_the_order_of_location_then_class():
    found = decoder_for((5, 15))(np.zeros((75, 2), "f"), np.zeros((75, 4), "f"), np.zeros(75, "f"), 240, 80)
    centres = [(16 * x + 8, 16 * y + 8) for y in range(5) for x in range(15)][:50]
    assert found.tolist() == [[x - 1, y - 1, x + 1, y + 1, 0.25, kind] for x, y in centres for kind in (0, 1)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("logit", "count"), [(-1e30, 0), (1e30, 1)])
def test_extreme_outputs_give_no_boxes_or_the_whole_image(logit, count):
    found = decoder_for((2, 2))(np.full((4, 1), logit, "f"), np.full((4, 4), logit, "f"), np.zeros(4, "f"), 50, 30)
    assert found.shape == (count, 6) and found.tolist() == [[0, 0, 50, 30, 0.5, 0]][:count]


def test_gates_are_ranked_by_centerness_above_the_decision_threshold():
    decoder = decoder_for((1, 2), decisions=True, decision_threshold=0.4)
    found = decoder(np.float32([[1, 0], [0, 1]]), np.zeros((2, 4), "f"), np.float32([-50, 0]), 32, 16)
    np.testing.assert_allclose(found[:, 4:], [[0.7, 1], [0.4, 0]], rtol=1e-6)


@pytest.mark.parametrize("size", [(3775, 1571), (1571, 3775), (640, 427), (333, 333), (101, 250)])
def test_a_centred_box_survives_the_round_trip_through_the_backbones_pixels(size):
    box = np.array([size[0] // 7, size[1] // 9, size[0] * 3 // 4, size[1] * 7 // 8])
    image = Image.new("RGB", size)
    image.paste("white", tuple(box.tolist()))
    pixels, edges = np.asarray(letterboxed(image, (448, 448), "center"))[..., 0] / 255, []
    for line in (pixels[224], pixels[:, 224]):  # the brightness on each side of the middle adds up to a length
        edges.append([224 - line[:224].sum(), 224 + line[224:].sum()])
    in_frame = np.transpose(edges).ravel() * 512 / 448
    decoder = decoder_for((32, 32), letterbox="center", box_form="distances")
    classes = np.where(np.arange(1024) == 16 * 32 + 16, 9, -99).astype("f")[:, None]
    found = decoder(classes, np.tile(np.abs(in_frame - 264), (1024, 1)), np.zeros(1024, "f"), *size)
    np.testing.assert_allclose(found[0, :4], box, atol=0.25)


@pytest.mark.parametrize("size", [(5000, 1), (1, 5000), (1, 1)])
def test_a_centred_sliver_is_not_lost(size):
    assert np.max(letterboxed(Image.new("RGB", size, "white"), (42, 28), "center")) == 255


def test_the_copy_beside_a_model_finds_its_own_manifest(tiny):
    features = features_like_a_backbone(1, seed=2)
    with hcompile.load(tiny / "onnx") as head:
        outputs, wanted = head(features), head.detect(features, [(300, 200)])[0]
    copy = runpy.run_path(str(tiny / "onnx/decode.py"))["Decoder"].from_manifest()
    assert len(wanted) and np.array_equal(copy(*(each[0] for each in outputs), 300, 200), wanted)
    assert "import hcompile" not in (text := (tiny / "onnx/decode.py").read_text()) and "from hcompile" not in text
