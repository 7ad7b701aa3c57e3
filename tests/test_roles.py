import numpy as np
import pytest
from reference import CHANNELS, KINDS, make_state

from hcompile import InputError
from hcompile.compiler.frontend.roles import assign_roles

LAYERS = {"classes": "cls_", "centerness": "ctr_", "hidden": "reg_hidden.", "project": "project."}
NAMINGS = {
    "ours": {},
    "modules": {"cls_": "cls_head.", "ctr_": "ctr_head.", "reg_weight": "reg.weight", "reg_bias": "reg.bias"},
    "torchvision": {"cls_": "cls_logits.", "ctr_": "bbox_ctrness.", "reg_out": "bbox_reg", "scale_params": "scales"},
    "sequential": {"reg_hidden": "box_mlp.0", "reg_out": "box_mlp.2", "scale_norms": "block.ln", "project": "down"},
    "camel": {"cls_": "classHead.", "ctr_": "objHead.", "scale_norms": "LayerNorm"},
    "other stems": {"cls_weight": "prototypes", "cls_bias": "class_bias", "ctr_bias": "centerness_bias"},
    "a bare bias": {"cls_weight": "prototypes", "cls_bias": "bias"},
    "short": {"_weight": "_w", "_bias": "_b", "norms.0.weight": "norms.0.gamma", "norms.0.bias": "norms.0.beta"},
}


def arrays(kind="box32", **options):
    return {name: tensor.double().numpy() for name, tensor in make_state(kind, **options).items()}


def renamed(state, renames):
    for old, new in renames.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


def assert_roles(roles, state):
    for role, stem in (LAYERS | {"boxes": "reg_" if "reg_weight" in state else "reg_out."}).items():
        if (layer := getattr(roles, role)) is None:
            assert f"{stem}weight" not in state
        else:
            assert np.array_equal(layer.weight, state[f"{stem}weight"])
            assert np.array_equal(layer.bias, state.get(f"{stem}bias", np.zeros(20)))
    assert len(roles.norms) * 2 == sum("norms" in name for name in state)
    for band, norm in enumerate(roles.norms):
        assert np.array_equal(norm[1:], [state[f"scale_norms.{band}.{part}"] for part in ("weight", "bias")])
    assert np.array_equal(roles.box_scales, state.get("scale_params"))


@pytest.mark.parametrize("classes", [1, 4, 6, 20, CHANNELS])
@pytest.mark.parametrize("naming", NAMINGS)
def test_any_naming_order_and_class_count(naming, classes):
    for kind in KINDS:
        state = arrays(kind, classes=classes)
        spelled = {f"module.regressor.{n}": t for n, t in reversed(renamed(state, NAMINGS[naming]).items())}
        assert_roles(assign_roles(spelled), state)


def test_bands_are_ordered_by_number_and_may_have_a_scale_each():
    state = arrays(bands=12)
    spelled = state | {f"scales.{band}.scale": np.array(value) for band, value in enumerate(state["scale_params"])}
    del spelled["scale_params"]
    assert_roles(assign_roles(dict(sorted(spelled.items()))), state)


@pytest.mark.parametrize("norm_shape", [(-1, 1, 1), (1, -1, 1, 1)])
def test_convolution_shapes(norm_shape):
    state = arrays("dim20")
    shaped = {n: t.reshape(norm_shape) if t.ndim == 1 else t[..., None, None] for n, t in state.items()}
    assert_roles(assign_roles(shaped), state)


def test_shapes_alone_decide_where_they_can():
    blind = {"cls_": "a.", "ctr_": "b.", "reg_": "c."}
    assert_roles(assign_roles(renamed(arrays("linear"), blind)), arrays("linear"))
    for classes, pair in [(1, "a.weight from b.weight"), (4, "a.weight from c.weight")]:
        with pytest.raises(InputError, match=pair):
            assign_roles(renamed(arrays("linear", classes=classes), blind))


@pytest.mark.parametrize("name", [name for name in arrays("dim20") if name != "scale_params"])
def test_a_missing_tensor_is_an_error(name):
    state = arrays("dim20")
    del state[name]
    with pytest.raises(InputError):
        assign_roles(state)


@pytest.mark.parametrize(
    ("extra", "shape"),
    [
        ("logit_scale", ()),
        ("input_scale", (1,)),
        ("temperature", ()),
        ("pos_embed", (1, 96, CHANNELS)),
        ("smooth.weight", (CHANNELS, 1, 3, 3)),
        ("cls_hidden.weight", (CHANNELS, CHANNELS)),
        ("cls_norm.weight", (CHANNELS,)),
        ("stem.weight", (CHANNELS, CHANNELS)),
    ],
)
def test_a_tensor_of_another_architecture_is_named_and_never_given_a_role(extra, shape):
    state = arrays("prototype") | {extra: np.ones(shape)}
    if extra.endswith("weight"):
        state[extra.replace("weight", "bias")] = np.ones(CHANNELS)
    with pytest.raises(InputError, match=extra):
        assign_roles(state)


def test_a_norm_of_another_kind_is_refused():
    with pytest.raises(InputError, match="not named as a LayerNorm"):
        assign_roles(renamed(arrays("dim20"), {"scale_norms": "group_norms"}))


@pytest.mark.parametrize(("name", "size"), [("scale", 1), ("scale.weight", 1), ("scales", 6), ("reg_scale", 4)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_scale_that_may_be_a_temperature_is_refused(name, size, has_bias):
    state = {n: t for n, t in arrays("prototype").items() if has_bias or n != "cls_bias"}
    with pytest.raises(InputError, match=rf"{name} may scale the boxes, or be a cosine head's temperature.*\.pt2"):
        assign_roles(state | {name: np.full(size, 20.0)})


@pytest.mark.parametrize("name", ["scales.0.scale", "box_scale", "scale_params"])
def test_one_scale_that_is_named_for_the_boxes_or_their_band(name):
    assert assign_roles(arrays("prototype") | {name: np.array([1.5])}).box_scales.tolist() == [1.5]


def test_a_bias_that_fits_no_layer_or_two_is_refused():
    with pytest.raises(InputError, match="class_bias is the bias of no one layer"):
        assign_roles(renamed(arrays("prototype"), {"cls_bias": "class_bias"}) | {"cls_bias": np.ones(6)})
    with pytest.raises(InputError, match="a_bias is the bias of no one layer"):
        assign_roles(renamed(arrays("prototype", classes=4), {"cls_bias": "a_bias", "reg_bias": "b_bias"}))


def test_a_hidden_layer_that_every_output_could_read_is_refused():
    state = arrays("prototype") | {"mlp.0.weight": np.ones((CHANNELS, CHANNELS)), "mlp.0.bias": np.ones(CHANNELS)}
    with pytest.raises(InputError, match=r"mlp\.0\.weight may serve every output"):
        assign_roles(state)
