from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backbone_cases import TIMM, TRANSFORMERS, from_transformers
from modules import Step, tokens
from networks import LAYERS, MAPS, FocalHead, ShuffleBlock, assert_equal_outputs, converted, kinds, run, shaken
from torch import nn

from hcompile import InputError
from hcompile.compiler import ir
from hcompile.compiler.frontend.exported import spatial
from hcompile.compiler.frontend.exported.archive import read_archive
from hcompile.compiler.frontend.exported.convert import convert_network
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.frontend.tracing import trace
from hcompile.compiler.passes import tiling
from hcompile.compiler.passes.fold import as_integers
from hcompile.compiler.passes.fold_network import fold_network

slow = pytest.mark.slow
CORE = ("transposed, overlapping", "group norm as ONNX has it", "softmax of bins", "rotary positions", "class token")


def folded(module, *shapes):
    graph = converted(module, *shapes).graph
    inputs = [np.random.default_rng(0).normal(size=(1, op.channels, *op.grid)) for op in graph.inputs.values()]
    assert_equal_outputs((result := fold_network(graph))(inputs), graph(inputs))
    return result


def archived(module, inputs, path, decomposed=False, **options):
    program = torch.export.export(module, tuple(inputs), **options)
    torch.export.save(program.run_decompositions() if decomposed else program, path / "model.pt2")
    return read_archive(path / "model.pt2", "model.pt2")


@pytest.mark.parametrize("layer", [pytest.param(name, marks=() if name in CORE else slow) for name in LAYERS])
def test_each_layer_follows_torch_and_folds(layer):
    folded(shaken(LAYERS[layer]))


@slow
@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_may_be_exported_for_several_images(layer):
    converted(shaken(LAYERS[layer]), (2, *MAPS[1:]))


@slow
@pytest.mark.parametrize(
    "layer",
    ["transposed", "group norm", "instance norm", "log softmax", "global pools", "attention", "encoder layer", "1-D"],
)
def test_layers_may_be_decomposed(layer, tmp_path):
    module, x = shaken(LAYERS[layer]), torch.randn(MAPS)
    assert_equal_outputs(run(convert_network(archived(module, [x], tmp_path, True)), [x]), [module(x).detach()])


@pytest.mark.parametrize(
    ("layers", "wanted"),
    [
        ([nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.BatchNorm2d(8)], ["Conv"]),
        ([nn.BatchNorm2d(8), nn.Conv2d(8, 4, 2, groups=2)], ["Conv"]),
        ([nn.Tanh(), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 3, padding=1)], ["Activation", "Sum", "Conv"]),
        ([nn.ConstantPad2d((0, 1, 0, 1), -torch.inf), nn.MaxPool2d(3, 2)], ["MaxPool"]),
        ([nn.ReLU(), nn.ZeroPad2d(1), nn.MaxPool2d(3, 2)], ["Activation", "MaxPool"]),
        (
            [nn.Conv2d(8, 8, 1), nn.ChannelShuffle(2), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 2, 1)],
            ["Dense", "Conv", "Dense"],
        ),
    ],
)
def test_padding_gains_and_shuffles_leave_no_ops_of_their_own(layers, wanted):
    assert kinds(folded(shaken(lambda: nn.Sequential(*layers)))) == wanted


def test_pixels_keep_their_steps_before_a_padded_convolution():
    def normalized(x, conv):
        return conv((x.flip(3).permute(0, 3, 1, 2) / 255 - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.25)

    graph = folded(Step(normalized, nn.Conv2d(3, 4, 3, 2, 1)), torch.randint(256, (1, 9, 7, 3), dtype=torch.uint8))
    assert graph.input.is_pixels and graph.input.grid == (9, 7) and kinds(graph) == ["Sum", "Conv"]
    assert (graph.ops[1].gains == 1).all()
    np.testing.assert_allclose(graph.ops[1].bias, [-153, -127.5, -102], rtol=1e-6)


def test_the_splits_of_a_shuffle_network_become_slices():
    blocks = shaken(lambda: nn.Sequential(nn.Conv2d(8, 24, 1), *map(ShuffleBlock, [24] * 4), nn.Conv2d(24, 5, 3)))
    selects = [op for op in folded(blocks).ops if isinstance(op, ir.Select)]
    assert selects and all(op.is_slice for op in selects)


def test_attention_is_two_products_and_a_softmax():
    found = [kind for kind in kinds(folded(LAYERS["rotary positions"]())) if kind not in ("Select", "Constant")]
    assert sorted(found) == ["Activation", "MatMul", "MatMul", "Product", "Product", "Softmax", "Sum", "Sum"]


@pytest.mark.parametrize(
    ("shape", "function", "layer", "grid"),
    [
        ((1, 6, 7, 5), lambda x: x.permute(0, 3, 1, 2), nn.Conv2d(5, 2, 3), (6, 7)),
        ((1, 6, 7, 3), lambda x: x, nn.Conv2d(6, 2, 3), (7, 3)),
        ((6, 7, 3), lambda x: x.permute(2, 0, 1)[None], nn.Conv2d(3, 2, 3), (6, 7)),
        ((1, 12, 5), lambda x: x.relu(), nn.Linear(5, 2), (1, 12)),
        ((1, 5, 12), lambda x: x.transpose(1, 2), nn.Linear(5, 2), (1, 12)),
        ((1, 12, 5), lambda x: x.mT.unflatten(2, (3, 4)), nn.Conv2d(5, 2, 3), (1, 12)),
        ((1, 5), lambda x: x, nn.Linear(5, 2), (1, 1)),
        ((1, 2, 3, 4, 5), lambda x: x.flatten(1, 2), nn.Conv2d(6, 2, 3), (4, 5)),
    ],
)
def test_an_inputs_layout_follows_from_its_first_layer(shape, function, layer, grid):
    assert converted(Step(lambda x, first: first(function(x)), layer), shape).graph.input.grid == grid


def test_a_head_that_decodes_its_own_boxes_keeps_a_value_for_each_level():
    graph = folded(shaken(FocalHead), (1, 8, 20, 18), (1, 12, 10, 9))
    assert [graph.shapes[x] for x in graph.output_values] == [((20, 18), 7), ((10, 9), 7)]
    assert kinds(graph).count("Softmax") == 2 and not {"Gather", "Resample"} & {*kinds(graph)}


def test_anchors_on_an_axis_of_their_own_are_a_value_each():
    graph = converted(LAYERS["decoded in place"]()).graph
    assert [graph.shapes[x] for x in graph.output_values] == [((6, 10), 4)] * 2 and "Gather" not in kinds(graph)


def test_outputs_are_chosen_by_name_and_the_rest_are_left_out():
    program = trace(Step(lambda x: {"maps": [x.relu(), x.cumsum(1)], "class/scores": tokens([x.sigmoid()])}), MAPS[1:])
    graph, specs = convert_network(program, ["class/scores", "maps.0"])
    assert [specs[name][:3] for name in graph.outputs] == [("class/scores", (1, 60, 8), False), ("maps.0", MAPS, True)]
    with pytest.raises(InputError, match=r"cannot compile aten\.cumsum"):
        convert_network(program)
    with pytest.raises(InputError, match=r"no output maps; its outputs are maps\.0, maps\.1, class/scores"):
        convert_network(program, ["maps"])


@slow
def test_dynamic_sizes_must_be_given(tmp_path):
    module, x, dynamic = nn.Conv2d(8, 2, 3), torch.randn(3, 8, 5, 4), dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    program = archived(module, [torch.zeros(2, *MAPS[1:])], tmp_path, dynamic_shapes=(dynamic,))
    with pytest.raises(InputError, match=r"\[any, 8, any, any\]"):
        convert_network(program)
    with pytest.raises(InputError, match=r"exported as \[8, any, any\] an image, not \[7, 5, 4\]"):
        convert_network(program, shapes=[(1, 7, 5, 4)])
    assert_equal_outputs(run(convert_network(program, shapes=[(1, 8, 5, 4)]), [x]), [module(x).detach()])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.max(1).indices + 0.5, "add.*by-product"),
        (lambda x: x.flatten(2).topk(3).values, "topk.*no rule"),
        (lambda x: (x, torch.ones(3)), "output 1: it does not depend on the input"),
        (lambda x: x * x.flatten(2).softmax(2).view(x.shape), "mul.*treats locations as channels"),
    ],
)
def test_what_a_network_cannot_do_is_refused_by_name(function, message):
    with pytest.raises(InputError, match=message):
        convert_network(trace(Step(function), (2, 20, 20)))


def test_the_check_finds_a_fault(monkeypatch):
    convolve = spatial._convolve
    monkeypatch.setattr(spatial, "_convolve", lambda graph, x, k, *rest: convolve(graph, x, k.swapaxes(2, 3), *rest))
    with pytest.raises(InputError, match="differs from torch's"):
        convert_network(trace(nn.Conv2d(8, 2, 3), MAPS[1:]))


def test_a_checkpoint_whose_program_has_one_input_and_its_shape_still_opens():
    path, x = Path(__file__).parent / "formats/v1/program.pt", torch.randn(1, 4, 5, 6)
    wanted = tokens([F.conv2d(x, *torch.load(path)["state_dict"].values(), padding=1)])
    found = read_head(path, {}).on_grid(None).graph(x.numpy())
    assert_equal_outputs(found, [wanted[..., :3], wanted[..., 3:7], wanted[..., 7]])


@pytest.mark.parametrize("seed", range(4))
def test_a_tile_of_a_convolutional_network_agrees_with_the_whole_in_its_corner(seed, monkeypatch):
    def layers(x, first, second):
        y = F.max_pool2d(first(x), 3, 2, 1) + torch.arange(float(-(-x.shape[3] // 4)))
        return y + F.interpolate(second(y), y.shape[2:])[..., :1, :1] * 0

    shape = (1, 2, *np.random.default_rng(seed).integers(40, 70, 2).tolist())
    graph = converted(Step(layers, nn.Conv2d(2, 3, 3, 2, 1), nn.Conv2d(3, 3, 2, 2)), shape).graph
    monkeypatch.setattr(tiling, "MOST_VALUES", 2000)
    tiles, x = tiling.Tiling(graph), torch.randn(shape)
    part = tiles.graph.evaluate(torch.tensor(tiles.of_images(x.numpy())[0][None]))[-1]
    whole = graph.evaluate(x)[-1]
    assert part.numel() < whole.numel()
    torch.testing.assert_close(part[:, :3, :3], whole[:, :3, :3])


def test_attention_is_not_tiled(monkeypatch):
    monkeypatch.setattr(tiling, "MOST_VALUES", 100)
    graph = converted(LAYERS["attention"]()).graph
    assert tiling.Tiling(graph).graph is graph


def test_integers_are_found_only_where_a_whole_row_has_them():
    integers = np.random.default_rng(0).integers(-127, 128, (5, 400))
    integers[:, :20], integers[:, 20:22] = 0, [127, 1]
    integers[0] = 0
    weight = integers * 0.013
    assert np.array_equal(as_integers(weight, 8), integers)
    weight[-1, -1] += 0.004
    assert as_integers(weight, 8) is None


@slow
@pytest.mark.parametrize("levels", [1, 3])
@pytest.mark.parametrize("kind", ["fcos.FCOSHead", "retinanet.RetinaNetHead"])
def test_torchvisions_heads_convert_unchanged(kind, levels):
    from torchvision.models import detection

    file, name = kind.split(".")
    head = shaken(lambda: getattr(getattr(detection, file), name)(32, 1 if file == "fcos" else 3, 5))
    maps = [torch.randn(1, 32, 20 >> k, 18 >> k) for k in range(levels)]
    network, wanted = convert_network(trace(head, maps)), head(maps)
    assert_equal_outputs(run(network, maps), [each.detach() for each in wanted.values()])
    assert [network.specs[name].name for name in network.graph.outputs] == list(wanted)
    assert not {"Gather", "Select", "Resample"} & {*kinds(network.graph)}


@slow
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_models_convert_as_modules_and_archives(name, tmp_path):
    model, x = from_transformers(name), torch.randn(1, 3, 32, 32)
    network = convert_network(archived(model, [x], tmp_path), ["last_hidden_state"])
    assert_equal_outputs(run(network, [x]), [model(x).last_hidden_state.detach()])
    found = kinds(folded(model, x))
    assert found.count("MatMul") == (0 if name == "ResNet" else 6) and found.count("Gather") < 4
    assert found.count("Product") <= 3 * 5  # a gate, and two for each of the queries and the keys


@slow
def test_blocks_that_no_output_reads_are_left_out():
    def early(x, model):
        blocks = model(x, output_hidden_states=True).hidden_states[1:3]
        return torch.cat([F.layer_norm(each[:, 5:], [32]) for each in blocks], 2).mT.unflatten(2, (4, 6))

    graph = folded(Step(early, from_transformers("Dinov2WithRegisters")), (1, 3, 32, 48))
    assert kinds(graph).count("Softmax") == 2 and graph.shapes[-1] == ((4, 6), 64)


@slow
@pytest.mark.parametrize("name", TIMM)
def test_timms_models_convert(name):
    import timm

    graph = folded(shaken(lambda: timm.create_model(name, num_classes=3, **TIMM[name])), (1, 3, 32, 32))
    assert kinds(graph).count("Gather") < 4
