import collections
import dataclasses
import json
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from brevitas import nn as qnn
from brevitas.graph.calibrate import calibration_mode
from brevitas.quant import Int8AccumulatorAwareWeightQuant, Int8ActPerTensorFloat, Int32Bias
from modules import (
    BLOCKS,
    COMPOSITES,
    CenterNet,
    Chain,
    Cofiber,
    Cosine,
    Haar,
    Predict,
    SlimFcos,
    Step,
    expected,
    random_head,
    ready,
    relative_errors,
)
from reference import (
    CHANNELS,
    CLASSES,
    GRID,
    as_job,
    errors,
    extreme_features,
    features_like_a_backbone,
    make_state,
    mismatches,
    quantized,
)
from torch import nn

import hcompile
from hcompile.compiler import ir
from hcompile.compiler.detector import OUTPUT_NAMES
from hcompile.compiler.frontend.checkpoint import write_checkpoint
from hcompile.compiler.frontend.exported import spatial
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.frontend.tracing import trace
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.expression import Expression, X
from hcompile.compiler.ir.floatgraph import Activation
from hcompile.pipeline import make_planner
from hcompile.quantize.lowering import lower
from hcompile.targets import get_target
from hcompile.targets.base import RunOptions

CALIBRATION, FEATURES = features_like_a_backbone(12, seed=1), features_like_a_backbone(3, seed=2)
SMALL = {"grid": GRID, "channels": CHANNELS}
slow = pytest.mark.slow
CORE = ("conv", "layer norm", "in place", "squeeze-excite", "shift", "where")


def export(head, path, batch=1, **options):
    torch.export.save(torch.export.export(head, (torch.zeros(batch, CHANNELS, *GRID),), **options), path)
    return path


def assert_follows(head):
    """In floats, and in integers with calibration data and without."""
    graph, _, _settings = float_head = read_head(head, SMALL).on_grid(None)
    wanted = expected(head, FEATURES)
    assert max(errors(graph(FEATURES), wanted)) < 1e-5
    for calibration, allowed in ((CALIBRATION, 0.05), (None, 0.03)):
        found = interpreter.run(quantized(float_head, calibration), FEATURES)
        assert max(relative_errors(found, wanted)) < allowed, calibration is not None


@pytest.mark.parametrize("width", [12, pytest.param(CHANNELS, marks=slow)])
@pytest.mark.parametrize("block", [pytest.param(name, marks=() if name in CORE else slow) for name in BLOCKS])
def test_each_block_follows_torch(block, width):
    assert_follows(ready(Chain, [block], width))


@pytest.mark.parametrize("block", BLOCKS)
@slow
def test_a_trained_rounding_is_not_repeated_after_the_next_block(block):
    head = ready(Chain, [block], CHANNELS)
    head.stem = Step(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.75, 0, -4, 3))
    assert_follows(head)


@pytest.mark.parametrize("function", [torch.relu, lambda x: 5 * F.normalize(x, dim=1)], ids=["relu", "norm"])
@slow
def test_a_matrix_reads_joined_values_of_unlike_widths_equally_well(function):
    head, half = ready(Chain, [], CHANNELS), CHANNELS // 2
    head.blocks = Step(lambda x, conv: torch.cat([x[:, :half], function(conv(x))], 1), nn.Conv2d(CHANNELS, half, 1))
    _graph, _, _settings = float_head = read_head(head, SMALL).on_grid(None)
    for calibration in (CALIBRATION, None):
        found = interpreter.run(quantized(float_head, calibration), FEATURES)
        assert max(relative_errors(found, expected(head, FEATURES))) < 0.025


@pytest.mark.parametrize("composite", COMPOSITES)
@slow
def test_each_composite_follows_torch(composite):
    head = ready(Chain, [])
    head.blocks = Step(COMPOSITES[composite])
    assert_follows(head)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GroupNorm(3, 12),
        lambda: nn.ConvTranspose2d(12, 12, 4, 2, 1),
        lambda: Step(lambda x: x.unflatten(1, (3, 4)).softmax(2).flatten(1, 2) * 4),
        lambda: Step(lambda x: x.log_softmax(1)),
        lambda: Step(lambda x: x * x.amax(1, keepdim=True).sigmoid() + torch.arange(GRID[1]) / 6),
        lambda: Step(lambda x: torch.cat([x[:, 1:], torch.ones(1, 1, *GRID).cumsum(3).expand(len(x), -1, -1, -1)], 1)),
    ],
    ids=["group norm", "transposed", "softmax", "log softmax", "maximum and constant", "coordinates"],
)
@slow
def test_the_ops_of_other_peoples_heads_follow_torch(make):
    head = ready(Chain, [])
    head.blocks = ready(make)
    assert_follows(head)


def test_a_mean_of_more_tokens_than_a_vector_may_have_runs():
    head, features = (
        Step(lambda x, predict: predict([COMPOSITES["mean of tokens"](x)]), ready(Predict, 4)),
        torch.randn(1, 4, 20, 18),
    )
    graph, _detector, _ = read_head(head, {"grid": (20, 18), "channels": 4}).on_grid(None)
    assert max(errors(graph(features.numpy()), expected(head, features.numpy()))) < 1e-5


def with_trained_statistics(layers, stuck_at=None, seed=0):
    """Batch norms that have seen the features, and so magnify whatever is small."""
    head = ready(Chain, [], seed=seed)
    head.blocks.extend(layers())
    with torch.no_grad():
        if stuck_at:
            head.stem.bias[:3] = stuck_at
            head.stem.weight[:3] *= stuck_at < 0
        head.train()(torch.tensor(CALIBRATION))
    return head.eval()


def batch_norm():
    return nn.BatchNorm2d(12, momentum=None)


@pytest.mark.parametrize(
    "layers",
    [lambda: (Step(lambda x: x / 15), nn.GELU(), batch_norm()), lambda: (Step(lambda x: 30 * (x / 30).tanh()),)],
    ids=["by a norm", "by a gain"],
)
@slow
def test_an_activations_steps_stay_small_where_they_are_magnified(layers):
    assert_follows(with_trained_statistics(layers))


@pytest.mark.parametrize(
    ("layers", "stuck_at"),
    [
        (lambda: (nn.ReLU(), batch_norm()), -30),
        (lambda: (nn.ReLU(), nn.Conv2d(12, 12, 3, padding=1, groups=12), batch_norm()), -30),
        (lambda: (nn.GELU(), batch_norm()), 0.37),
    ],
    ids=["dead", "dead, then a bias", "constant"],
)
@pytest.mark.parametrize("seed", range(4))
@slow
def test_stuck_channels_before_a_batch_norm_cost_the_others_little(layers, stuck_at, seed):
    head = with_trained_statistics(layers, stuck_at, seed)
    planner = make_planner(as_job(read_head(head, SMALL).on_grid(None), CALIBRATION))
    for _ in range(2):  # fine-tuning and budgets lower a head again
        found = interpreter.run(lower(planner.graph, planner.plan()), FEATURES)
        assert max(relative_errors(found, expected(head, FEATURES))) < 0.04


@pytest.mark.parametrize("options", [{"activation_bits": 8}, {"activation_bits": 8, "weight_bits": 4}])
@slow
def test_narrow_hidden_values_need_calibration(options):
    _graph, _, _settings = float_head = read_head(ready(SlimFcos), SMALL | options).on_grid(None)
    with pytest.raises(hcompile.InputError, match=r"off by .*give --calib"):
        quantized(float_head)
    quantized(float_head, CALIBRATION)


def test_a_stride_of_three_is_not_taken_for_four():
    head = Step(lambda x, predict: predict([F.avg_pool2d(x, 3)]), ready(Predict, CHANNELS))
    _graph, detector, _ = read_head(head, SMALL | {"grid": 10}).on_grid(None)
    assert [band.reduction for band in detector.bands] == [3]


@pytest.mark.parametrize("grid", [16, 37, 40])
@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
@slow
def test_padding_and_other_pooling_leave_strides_alone(pool, grid):
    def pyramid(x, predict):
        x = x + F.interpolate(F.adaptive_avg_pool2d(x, 6), x.shape[2:])
        return predict([pool(x, 3, stride, 1) for stride in (1, 2, 4, 8)])

    _graph, detector, _ = read_head(Step(pyramid, ready(Predict, 4)), {"grid": grid, "channels": 4}).on_grid(None)
    assert [band.reduction for band in detector.bands] == [1, 2, 4, 8]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["channels first", "channels last"])
@pytest.mark.parametrize("grid", [(6, 2), (2, 6)])
@slow
def test_a_level_may_be_one_location_wide_or_high(grid, order):
    plain = Step(lambda x, predict: predict([x, F.avg_pool2d(x, 2)]), ready(Predict, CHANNELS))
    head = Step(lambda x, inner: [[level.permute(order) for level in each] for each in inner(x)], plain)
    features = features_like_a_backbone(1, grid=grid)
    graph, _detector, _ = read_head(head, SMALL | {"grid": grid}).on_grid(None)
    assert max(errors(graph(features), expected(plain, features))) < 1e-5


def test_rival_sets_of_outputs_are_refused():
    def twice(x, predict):
        return {name: dict(zip(OUTPUT_NAMES, (y for (y,) in predict([x])), strict=True)) for name in ("main", "aux")}

    with pytest.raises(hcompile.InputError, match=r"main\.class_logits, aux\.class_logits, some for the same grid"):
        read_head(Step(twice, ready(Predict, CHANNELS)), SMALL).on_grid(None)


@pytest.mark.parametrize(
    "pack",
    [
        collections.namedtuple("Outputs", OUTPUT_NAMES),
        dataclasses.make_dataclass("Outputs", OUTPUT_NAMES, slots=True),
        lambda *three: {
            "aux": [dict(zip(OUTPUT_NAMES, three, strict=True))],
            **dict(zip(OUTPUT_NAMES, three, strict=True)),
        },
    ],
    ids=["named tuple", "dataclass", "with auxiliary outputs"],
)
def test_outputs_in_other_containers(pack):
    predict = ready(Predict, CHANNELS)
    graph, _detector, _ = read_head(Step(lambda x, p: pack(*p([x])), predict), SMALL).on_grid(None)
    assert max(errors(graph(FEATURES), expected(Step(lambda x, p: p([x]), predict), FEATURES))) < 1e-5


@pytest.mark.parametrize("seed", range(12))
@slow
def test_random_heads_follow_torch(seed):
    assert_follows(random_head(seed))


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("make", [SlimFcos, CenterNet, Haar, Cosine, 100, 101, 102])
@slow
def test_heads_go_from_an_archive_to_onnx_and_lava_exactly(make, calibrated, tmp_path):
    head = random_head(make) if isinstance(make, int) else ready(make)
    calibration = CALIBRATION if calibrated else None
    onnx = hcompile.compile_head(export(head, tmp_path / "head.pt2"), "onnx-int8", tmp_path / "onnx", calib=calibration)
    graph = onnx.program.graph
    assert max(relative_errors(interpreter.run(graph, FEATURES), expected(head, FEATURES))) < 0.05
    features = np.concatenate([FEATURES[:1], extreme_features(graph)[:3]])
    for artifact in (onnx, hcompile.compile_head(onnx.folder, "lava", tmp_path / "lava")):
        with closing(
            get_target(artifact.program.manifest.target).start(artifact.folder, artifact.program.graph, RunOptions())
        ) as run:
            assert mismatches(run(features), interpreter.run(graph, features)) == 0


@pytest.mark.parametrize("gain", [0.01, 100])
@pytest.mark.parametrize("make", [SlimFcos, CenterNet, Haar, Cosine])
@slow
def test_uncalibrated_heads_take_much_larger_and_smaller_features(make, gain):
    head = ready(make)
    graph = quantized(read_head(head, SMALL).on_grid(None))
    assert not any(map(graph.input_format.objection, FEATURES * gain))
    assert max(relative_errors(interpreter.run(graph, FEATURES * gain), expected(head, FEATURES * gain))) < 0.03


@pytest.mark.parametrize("calibration", [CALIBRATION, None], ids=["calibrated", "uncalibrated"])
@slow
def test_an_archive_compiles_as_its_state_dict_does(calibration, tmp_path):
    state = make_state("box32")
    torch.save(state, tmp_path / "head.pt")
    graphs = [
        hcompile.compile_head(
            path, "onnx-int8", tmp_path / path.suffix, calib=calibration, activation="gelu", grid=GRID
        ).program.graph
        for path in (tmp_path / "head.pt", export(Cofiber(state), tmp_path / "head.pt2"))
    ]
    assert max(errors(*(interpreter.run(graph, FEATURES) for graph in graphs))) < 1e-3
    first, second = (collections.Counter(type(op) for op in graph.ops) for graph in graphs)
    assert first == second


@pytest.mark.parametrize("form", ["batch of 3", "dynamic", "decomposed", "checkpoint", "named .pt"])
@slow
def test_every_form_of_export_gives_the_same_head(form, tmp_path):
    head, path, features = ready(SlimFcos), tmp_path / "head.pt2", FEATURES
    if form == "dynamic":
        any_size = torch.export.Dim.AUTO
        export(head, path, 2, dynamic_shapes=({0: any_size, 2: any_size, 3: any_size},))
        features = features_like_a_backbone(2, grid=(7, 10))
    elif form == "decomposed":
        torch.export.save(torch.export.export(head, (torch.tensor(FEATURES),)).run_decompositions(), path)
    elif form == "checkpoint":
        write_checkpoint(path := tmp_path / "head.pt", head.state_dict(), {}, trace(head, FEATURES.shape[1:]))
    else:
        path = export(head, path, 3).rename(tmp_path / ("head.pt" if "named" in form else "head.pt2"))
    graph, detector, _ = read_head(path, {}).on_grid(features.shape[2:] if form == "dynamic" else None)
    assert max(errors(graph(features), expected(head, features))) < 1e-5
    assert [band.reduction for band in detector.bands] == [1, 2]


def test_outputs_are_mapped_by_a_setting():
    def renamed(x, predict):
        classes, boxes, centerness = predict([x])
        return {"ctr": centerness, "extra": x, "cls": classes, "reg": boxes}

    head = Step(renamed, ready(Predict, CHANNELS))
    with pytest.raises(hcompile.InputError, match=r"returns ctr\.0, extra, cls\.0, reg\.0.*--outputs"):
        read_head(head, SMALL).on_grid(None)
    graph, _detector, _ = read_head(head, SMALL | {"outputs": "cls,reg,ctr"}).on_grid(None)
    assert max(errors(graph(FEATURES), expected(Step(lambda x, p: p([x]), *head.parts), FEATURES))) < 1e-5
    with pytest.raises(hcompile.InputError, match="box_logs: it needs 4"):
        read_head(head, SMALL | {"outputs": "reg,cls,ctr"}).on_grid(None)


REFUSED = {
    "cumsum": Step(lambda x: x.cumsum(1)),
    "sort": Step(lambda x: x.sort(1).values),
    "to": Step(lambda x: x.long().float()),
    "conv2d": Step(lambda x: F.conv2d(x, x[:, :, :1, :1].expand(12, -1, -1, -1))),
    "grid_sampler": Step(lambda x: F.grid_sample(x, torch.zeros(1, *GRID, 2), align_corners=True)),
    "adaptive_max_pool2d": nn.AdaptiveMaxPool2d(5),
    "dropout": Step(lambda x: F.dropout(x, training=True)),
}


@pytest.mark.parametrize("op", REFUSED)
def test_anything_else_is_refused_by_name_and_place(op):
    head = ready(Chain, [])
    head.blocks.append(REFUSED[op])
    with pytest.raises(hcompile.InputError, match=rf"cannot compile aten\.{op}\.\w+ at blocks\.0/"):
        read_head(head, SMALL).on_grid(None)


def edited(path, change):
    """A copy of an archive, with `change` applied to each entry's name and bytes."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_stem("edited"), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path.with_stem("edited")


def test_no_pickle_in_an_archive_is_ever_loaded(tmp_path):
    marker, head = tmp_path / "ran", ready(Cosine)
    trap = f"cos\nmkdir\n(V{marker}\ntR.".encode()
    path = export(head, tmp_path / "head.pt2")
    trapped = edited(path, lambda name, raw: trap if "sample_inputs" in name else raw)
    assert max(errors(read_head(trapped, {}).on_grid(None)[0](FEATURES), expected(head, FEATURES))) < 1e-5
    pickled = edited(
        path, lambda name, raw: trap if "weight_" in name else raw.replace(b'pickle": false', b'pickle": true')
    )
    with pytest.raises(hcompile.InputError, match="holds pickled weights"):
        read_head(pickled, {})
    assert not marker.exists()


def test_an_archive_runs_no_op_that_is_not_listed(tmp_path):
    path = export(ready(Cosine), tmp_path / "head.pt2")
    for target in (b"torch.ops.aten.from_file.default", b"os.system", b"_operator.attrgetter"):
        changed = edited(path, lambda name, raw, target=target: raw.replace(b"torch.ops.aten.exp.default", target))
        with pytest.raises(hcompile.InputError, match="no rule for it"):
            read_head(changed, {}).on_grid(None)


@slow
def test_a_damaged_archive_is_named(tmp_path, command):
    path = export(ready(Cosine), tmp_path / "head.pt2")
    random = np.random.default_rng(0)

    def without_a_key(name, raw):
        if not name.endswith(".json"):
            return raw
        node = tree = json.loads(raw)
        while isinstance(node, dict | list) and node:
            key = random.choice(list(node)) if isinstance(node, dict) else random.integers(len(node))
            parent, node = node, node[key]
            if random.random() < 0.15:
                break
        parent[key] = [None, "x", -1, {}][random.integers(4)]
        return json.dumps(tree)

    refused = 0
    for _ in range(60):
        try:
            read_head(edited(path, without_a_key), {}).on_grid(None)
        except hcompile.InputError:
            refused += 1
    assert refused > 10
    path.write_bytes(path.read_bytes()[:2000])
    status, _, said = command(path, "--target", "onnx-int8")
    assert status == 2 and "head.pt2 as a torch.export archive" in said


def ending_in(ending, classes=CLASSES, **settings):
    """The float head, the module's own outputs before `ending`, and the notes."""
    plain = ready(Predict, CHANNELS, 1, classes)
    head = read_head(Step(lambda x, p: ending(*(y for (y,) in p([x]))), plain), SMALL | settings)
    return head.on_grid(None), expected(Step(lambda x, p: p([x]), plain), FEATURES), "\n".join(head.provenance.notes)


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        lambda boxes: boxes * 5 + 45,
        *(
            pytest.param(each, marks=slow)
            for each in (
                lambda boxes: (boxes * 0.9).exp() * 16,
                lambda boxes: boxes.clamp(-4, 8).exp(),
                lambda boxes: boxes.relu() + 1e-3,
                F.softplus,
                lambda boxes: (0.4 * boxes).relu() / 16,
                lambda boxes: boxes.clamp(max=3).exp(),
                lambda boxes: boxes.sigmoid() * 640,
            )
        ),
    ],
)
def test_boxes_that_are_distances_compile_as_distances(function):
    head, (classes, boxes, ctr), notes = ending_in(lambda classes, boxes, ctr: (classes, function(boxes), ctr))
    assert head.settings.box_form == "distances" and "read as distances in pixels" in notes
    wanted = classes, function(torch.tensor(boxes)).numpy(), ctr
    assert max(relative_errors(head.graph(FEATURES), wanted)) < 1e-5
    assert max(relative_errors(interpreter.run(quantized(head, CALIBRATION), FEATURES), wanted)) < 0.05


def test_a_folder_decodes_distances_as_distances(tmp_path):
    head = Step(
        lambda x, p: [F.relu(y * 8) if k == 1 else y for k, (y,) in enumerate(p([x]))], ready(Predict, CHANNELS)
    )
    hcompile.compile_head(head, "onnx-int8", tmp_path / "out", calib=CALIBRATION)
    classes, boxes, centerness = (each[0] for each in expected(head, FEATURES))
    best = (torch.tensor(classes).sigmoid().amax(1) * torch.tensor(centerness).sigmoid()).argmax().item()
    centre = 16 * np.array([best % GRID[1], best // GRID[1]] * 2) + 8
    wanted = np.clip(centre + boxes[best] * [-1, -1, 1, 1], 0, [192, 128, 192, 128])
    with hcompile.load(tmp_path / "out") as compiled:
        np.testing.assert_allclose(compiled.detect(FEATURES[:1], [(192, 128)])[0][0, :4], wanted, atol=0.5)


@pytest.mark.parametrize(
    "function",
    [
        F.relu6,
        F.leaky_relu,
        *(pytest.param(f, marks=slow) for f in (lambda x: 8 * x.sigmoid(), lambda x: x.clamp(0, 12), F.gelu, F.elu)),
    ],
)
def test_boxes_that_may_be_either_need_their_form_given(function):
    def ending(classes, boxes, ctr):
        return classes.relu(), function(boxes), ctr

    with pytest.raises(hcompile.InputError, match="--box-form distances or --box-form logs"):
        ending_in(ending)
    for form in ("distances", "logs"):
        head, (_, boxes, _), _ = ending_in(ending, box_form=form)
        assert head.settings.box_form == form
        np.testing.assert_allclose(head.graph(FEATURES)[1], function(torch.tensor(boxes)), atol=1e-5)


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        (lambda classes, boxes, ctr: (classes, boxes, ctr.sigmoid()), "centerness_logits"),
        (lambda classes, boxes, ctr: ((classes.sigmoid() * ctr.sigmoid()).sqrt(), boxes, ctr), "class_logits"),
    ],
)
def test_scores_are_refused_for_the_logits_that_go_into_them(ending, named):
    with pytest.raises(hcompile.InputError, match=f"{named} end in a sigmoid.*return the logits"):
        ending_in(ending)


@pytest.mark.parametrize("classes", [4, CLASSES])
@pytest.mark.parametrize(
    "order", [(2, 1, 0), (1, 0, 2), *(pytest.param(x, marks=slow) for x in [(0, 1, 2), (2, 0, 1)])]
)
def test_three_unnamed_outputs_may_come_in_any_order(order, classes):
    head, wanted, notes = ending_in(lambda *three: [three[k] for k in order], classes)
    assert max(errors(head.graph(FEATURES), wanted)) < 1e-5
    assert (f"its outputs {', '.join(str(order.index(k)) for k in range(3))}" in notes) == (order != (0, 1, 2))


@slow
@pytest.mark.parametrize("function", [lambda x: x.clamp(min=-5), lambda x: x.clamp(-10, 10), lambda x: x.clamp(max=8)])
def test_clamped_logarithms_stay_logarithms(function):
    assert ending_in(lambda classes, boxes, ctr: (classes, function(boxes), ctr))[0].settings.box_form == "logs"


@slow
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (2, 0, 1)])
def test_one_class_is_told_from_the_centerness_by_its_lower_logits(order):
    head, (classes, boxes, ctr), _ = ending_in(lambda *x: [(x[0] - 4, *x[1:])[k] for k in order], 1)
    assert max(errors(head.graph(FEATURES), (classes - 4, boxes, ctr))) < 1e-5


def test_four_classes_that_look_like_the_boxes_need_their_position_given():
    def ending(classes, boxes, ctr):
        return boxes, classes + 3, ctr

    with pytest.raises(hcompile.InputError, match="--outputs 0,1,2 or --outputs 1,0,2"):
        ending_in(ending, 4)
    head, (classes, boxes, ctr), _ = ending_in(ending, 4, outputs="1,0,2")
    assert max(errors(head.graph(FEATURES), (classes + 3, boxes, ctr))) < 1e-5


def test_a_program_takes_no_setting_in_silence():
    def ending(*three):
        return three

    head, _, notes = ending_in(ending, activation="gelu", norm_eps=1e-3, bands=1)
    assert "--activation gelu is unused" in notes and "--norm-eps is unused" in notes and not head.settings.activation
    with pytest.raises(hcompile.InputError, match="bands is 1, not 3"):
        ending_in(ending, bands=3)
    normed = read_head(ready(Haar), SMALL | {"norm_eps": 1e-3})
    assert normed.on_grid(None).settings.norm_eps == 1e-5 and "have their own" in normed.provenance.notes[0]


@pytest.mark.parametrize("enabled", [True, False])
def test_autocast_and_no_grad_blocks_are_read_through(enabled, tmp_path):
    def blocks(x, first, second, predict):
        with torch.no_grad():
            y = first(x).relu()
            with torch.autocast("cpu", enabled=enabled):
                z = second(y)
                doubled = z * 2
        with torch.autocast("cpu", enabled=False):
            return predict([z.float().relu() + doubled + y])

    parts = nn.Conv2d(CHANNELS, 12, 1), nn.Conv2d(12, 12, 1), ready(Predict, 12)
    path, enabled = export(Step(blocks, *parts), tmp_path / "head.pt2"), False
    assert (
        max(errors(read_head(path, {}).on_grid(None).graph(FEATURES), expected(Step(blocks, *parts), FEATURES))) < 1e-5
    )


def test_an_activation_says_which_op_it_is():
    head = ready(Chain, [])
    head.blocks.extend([nn.GELU("tanh"), nn.Conv2d(12, 12, 1), Step(lambda x: x.clamp(min=0))])
    gelu, relu = (op for op in read_head(head, SMALL).on_grid(None).graph.ops if isinstance(op, Activation))
    assert (gelu.function, gelu.is_relu, relu.is_relu) == (Expression("gelu", (X, "tanh")), False, True)


def test_a_cosine_head_that_its_state_dict_cannot_describe_compiles_from_an_archive(tmp_path):
    head = ready(Cosine)
    torch.save(head.state_dict(), tmp_path / "head.pt")
    with pytest.raises(hcompile.InputError, match=r"torch\.export, as a \.pt2"):
        read_head(tmp_path / "head.pt", {})
    graph = read_head(export(head, tmp_path / "head.pt2"), {}).on_grid(None).graph
    assert max(errors(graph(FEATURES), expected(head, FEATURES))) < 1e-5


@pytest.mark.parametrize("block", ["conv", "depthwise"])
def test_the_check_of_a_large_head_passes_it_and_still_finds_a_fault(block, monkeypatch):
    head = ready(Chain, [block])
    monkeypatch.setattr("hcompile.compiler.frontend.exported.convert.LARGE", 0)
    read_head(head, SMALL).on_grid(None)
    convolve = spatial._convolve
    monkeypatch.setattr(spatial, "_convolve", lambda graph, x, k, *rest: convolve(graph, x, k.swapaxes(2, 3), *rest))
    with pytest.raises(hcompile.InputError, match="differs from torch's"):
        read_head(head, SMALL).on_grid(None)


READ_A_LARGE_HEAD = """
import sys
from modules import Cofiber
from reference import make_state
from hcompile.compiler.frontend.head import read_head
channels, grid = map(int, sys.argv[1:])
read_head(Cofiber(make_state("box32", channels, 80)), {"grid": grid, "channels": channels}).on_grid(None)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])  # ru_maxrss would start at pytest's own peak
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_wide_head_on_a_large_grid_is_read_in_little_memory():
    command = [sys.executable, "-c", READ_A_LARGE_HEAD, "1536", "128"]
    assert int(subprocess.check_output(command, cwd=Path(__file__).parent)) < 1.2 * 2**20


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = qnn.QuantConv2d(
            CHANNELS, 12, 3, padding=1, weight_bit_width=4, input_quant=Int8ActPerTensorFloat, bias_quant=Int32Bias
        )
        self.norm, self.relu = nn.BatchNorm2d(12), qnn.QuantReLU(bit_width=4)
        self.last = qnn.QuantLinear(12, CLASSES + 5, weight_bit_width=3, weight_scaling_per_output_channel=True)

    def forward(self, x):
        y = self.last(self.relu(self.norm(self.first(x))).flatten(2).transpose(1, 2))
        return y[..., :CLASSES], y[..., CLASSES:-1], y[..., -1]


@pytest.mark.parametrize("calibration", [CALIBRATION, None], ids=["calibrated", "uncalibrated"])
@slow
def test_a_brevitas_head_keeps_its_integers(calibration, tmp_path):
    head = ready(Quantized)
    with torch.no_grad(), calibration_mode(head):
        head(torch.tensor(CALIBRATION))
    graph = hcompile.compile_head(
        head.eval(), "onnx-int8", tmp_path / "out", calib=calibration, grid=GRID
    ).program.graph
    first, last = (op.weight for op in graph.ops if isinstance(op, ir.Dense | ir.Conv))
    assert np.array_equal(first, head.first.quant_weight().int().permute(0, 2, 3, 1).flatten(1))
    assert np.array_equal(last, head.last.quant_weight().int())
    assert max(errors(hcompile.load(tmp_path / "out")(FEATURES), expected(head, FEATURES))) < 0.005


class Rectifying(qnn.QuantConv2d):
    def forward(self, x):
        return super().forward(x).clamp(max=50)


class TwoScales(nn.Module):
    """One layer, whose bias is rounded otherwise at each call."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = (qnn.QuantIdentity(return_quant_tensor=True) for _ in range(2))
        self.conv = qnn.QuantConv2d(12, 12, 1, bias_quant=Int32Bias, weight_bit_width=3)

    def forward(self, x):
        return self.conv(self.fine(x)) + self.conv(self.coarse(x * 30)) / 30


def hooked():
    layer = qnn.QuantConv2d(12, 12, 1)
    layer.register_forward_hook(lambda _, __, result: result * 2)
    return layer


def calibrated_around(make):
    head = ready(Chain, [])
    head.blocks = make()
    with torch.no_grad(), calibration_mode(head):
        head(torch.tensor(CALIBRATION))
    return head.eval()


@pytest.mark.parametrize("make", [lambda: Rectifying(12, 12, 1), hooked, TwoScales], ids=["subclass", "hook", "bias"])
@slow
def test_what_a_plain_layer_cannot_do_is_refused_by_name(make):
    with pytest.raises(hcompile.InputError, match="cannot compile blocks"):
        read_head(calibrated_around(make), SMALL).on_grid(None)


@pytest.mark.parametrize(
    "make",
    [
        qnn.QuantSigmoid,
        qnn.QuantTanh,
        lambda: qnn.QuantConv2d(
            12, 12, 1, input_quant=Int8ActPerTensorFloat, weight_quant=Int8AccumulatorAwareWeightQuant
        ),
    ],
    ids=["sigmoid", "tanh", "accumulator-aware"],
)
@slow
def test_other_brevitas_layers_keep_their_function(make):
    head = calibrated_around(make)
    assert max(errors(read_head(head, SMALL).on_grid(None)[0](FEATURES), expected(head, FEATURES))) < 1e-3


def test_a_missing_activation_scale_is_named(tmp_path):
    with pytest.raises(hcompile.InputError, match=r"activation scale of first\.input_quant was never"):
        hcompile.compile_head(ready(Quantized), "onnx-int8", tmp_path / "out", grid=GRID)
