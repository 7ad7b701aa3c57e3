"""Works out what each tensor of a state dict is for, from shapes first and names second."""

import itertools
import os
import re
from typing import TypeVar

import numpy as np

from hcompile.errors import InputError
from hcompile.heads.cofiber import Layer, Layers

# Each is matched at the start of a word, so that `block` is no hint of `loc`.
HINTS = {
    "centerness": r"ctr|cent(er|re)|cnt|obj|conf(?!ig)",
    "classes": r"cls|class|proto|logit|categor",
    "boxes": r"reg|b?box|ltrb|loc",
    "hidden": r"hidden|reg|b?box|ltrb|loc|mlp",
    "project": r"proj|bottleneck|reduc|down",
}
BOX_SCALE_WORDS = {"scale", "scales", "param", "params", "weight", "reg", "box", "bbox", "band", "level"}
OTHER_NORMS = r"group|instance|batch|rms"
MAX_MATRICES = 5
OTHER_HEADS = "save another architecture with torch.export, as a .pt2 file"

T = TypeVar("T")


def assign_roles(tensors: dict[str, np.ndarray]) -> Layers:
    tensors = {name: _without_unit_kernel(tensor) for name, tensor in without_prefix(tensors).items()}
    for name, tensor in tensors.items():
        if tensor.ndim > 2 or not tensor.size:
            raise _unknown(f"tensor {name} {list(tensor.shape)} has no place in a known head")
    weights = {name: tensor for name, tensor in tensors.items() if not _is_bias(name)}
    vectors = [name for name, tensor in weights.items() if tensor.squeeze().ndim < 2]
    scales = _in_order([name for name in vectors if _is_scale(name)])
    norms = _in_order([name for name in vectors if _is_norm(name)])
    if branch := next((n for n in norms if _hints(n)), None):
        raise _unknown(f"the norm {branch} is named for one branch or layer, but a known head has one norm a band")
    if other := next((n for n in norms if any(re.match(OTHER_NORMS, word) for word in words(n))), None):
        raise _unknown(f"the norm {other} is not named as a LayerNorm, which a known head has")
    others = {name: weights[name] for name in sorted(weights.keys() - {*scales, *norms})}
    matrices = {name: np.atleast_2d(t) for name, t in others.items() if t.ndim == 2 or _hinted(name, "centerness")}
    assigned = _assign_matrices({name: matrix.shape for name, matrix in matrices.items()})
    if (hidden := assigned.get("hidden")) and not _hinted(hidden, "boxes") and len(set(matrices[hidden].shape)) == 1:
        raise _unknown(f"tensor {hidden} may serve every output, or the boxes alone")
    if unexplained := sorted(others.keys() - matrices.keys()):
        raise _unknown(f"tensor {unexplained[0]} has no place in a known head")
    box_scales = np.concatenate([weights[name].ravel() for name in scales]) if scales else None
    if box_scales is not None and not _scales_boxes(scales, len(box_scales), len(norms), matrices[assigned["classes"]]):
        raise _unknown(f"tensor {scales[0]} may scale the boxes, or be a cosine head's temperature")

    layers = _with_biases(matrices | {name: weights[name].ravel() for name in norms}, tensors, assigned.get("project"))
    by_role = {role: layers[name] for role, name in assigned.items()}
    branches = by_role["classes"], by_role["boxes"], by_role["centerness"]
    found = Layers(*branches, by_role.get("hidden"), by_role.get("project"), [layers[x] for x in norms], box_scales)
    for norm in found.norms:
        if len(norm.weight) != found.channels:
            raise _unknown(f"the norm {norm.name} has {len(norm.weight)} channels, but the head has {found.channels}")
    return found


def _unknown(cause: str) -> InputError:
    return InputError(f"{cause}; {OTHER_HEADS}")


def _scales_boxes(names: list[str], count: int, norms: int, classes: np.ndarray) -> bool:
    """Whether these are one number for each band's boxes, and not a temperature or one number a class or side."""
    said = set(words(names[0]))
    if said & {"params", "band", "level"} or re.search(r"\d", names[0]) or count == norms > 1:
        return True
    return count != 4 and (_hinted(names[0], "boxes") or ("scales" in said and count not in (1, len(classes))))


def _with_biases(
    weights: dict[str, np.ndarray], tensors: dict[str, np.ndarray], optional: str | None
) -> dict[str, Layer]:
    """A bias goes with the weight of its stem, or else with the one weight that its size and its name leave."""
    biases = {name: tensor.ravel() for name, tensor in tensors.items() if _is_bias(name)}
    partners = {weight: bias for weight in weights for bias in biases if _stem(bias) == _stem(weight)}
    for bias in sorted(biases.keys() - partners.values(), key=lambda name: (not _hints(name), name)):
        fitting = [name for name in weights if name not in partners and len(weights[name]) == len(biases[bias])]
        fitting = [name for name in fitting if _is_norm(name) == _is_norm(bias)]
        named = [name for name in fitting if _hints(name) & _hints(bias)]
        fitting = named or [name for name in fitting if not (_hints(name) and _hints(bias)) and name != optional]
        if len(fitting) != 1:
            raise _unknown(f"tensor {bias} is the bias of no one layer of a known head")
        partners[fitting[0]] = bias
    layers = {}
    for name, weight in weights.items():
        if name not in partners and name != optional:
            raise _unknown(f"tensor {name} has no bias: either it is missing, or this is another architecture")
        offsets = biases[partners[name]] if name in partners else np.zeros(len(weight))
        if len(offsets) != len(weight):
            raise InputError(f"tensor {partners[name]} has {len(offsets)} values, but {name} has {len(weight)} rows")
        layers[name] = Layer(_stem(name), weight, offsets)
    return layers


def _assign_matrices(shapes: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """The one assignment whose shapes fit, or among several, the one that the names support best."""
    listed = ", ".join(f"{name} {list(shape)}" for name, shape in itertools.islice(shapes.items(), 8)) or "none"
    fits = []
    for roles in itertools.permutations(HINTS, len(shapes)) if len(shapes) <= MAX_MATRICES else ():
        assigned = dict(zip(roles, shapes, strict=True))
        is_possible = all(_may_be(name, role) for role, name in assigned.items())
        if is_possible and _shapes_fit({role: shapes[name] for role, name in assigned.items()}):
            fits.append((sum(_hinted(name, role) for role, name in assigned.items()), assigned))
    if not fits:
        missing = [role for role in ("classes", "boxes", "centerness") if not any(_hinted(n, role) for n in shapes)]
        cause = f"it has no weights for {missing[0]}" if len(missing) == 1 else "it is not a head that hcompile knows"
        expected = "class [K, C], box [4, C] and centerness [1, C] weights"
        raise _unknown(f"{cause}: expected {expected}, found {listed}")
    best = [assigned for support, assigned in fits if support == max(support for support, _ in fits)]
    if len(best) > 1:
        unclear = sorted(name for role, name in best[0].items() if best[1].get(role) != name)
        raise _unknown(
            f"neither shapes nor names tell {' from '.join(unclear) if unclear[1:] else 'the role of ' + unclear[0]}"
        )
    return best[0]


def _shapes_fit(shape: dict[str, tuple[int, ...]]) -> bool:
    if not {"classes", "boxes", "centerness"} <= set(shape):
        return False
    width = shape["classes"][1]
    box_inputs, box_width = shape.get("hidden", (width, width))
    return (
        shape["centerness"] == (1, width)
        and shape["boxes"] == (4, box_inputs)
        and box_width == width
        and shape.get("project", (width,))[0] == width
    )


def _may_be(name: str, role: str) -> bool:
    hints = _hints(name)
    if role in ("hidden", "project") and hints & {"classes", "centerness"}:
        return False  # a layer of another branch
    if role == "project" and "boxes" in hints:
        return False
    if role not in ("hidden", "project") and "hidden" in words(name):
        return False
    return role in hints or not hints


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _hinted(name: str, role: str) -> bool:
    return any(re.match(HINTS[role], word) for word in words(name))


def _hints(name: str) -> set[str]:
    return {role for role in HINTS if _hinted(name, role)}


def _is_scale(name: str) -> bool:
    """A `logit_scale` or an `input_scale` is not."""
    said = set(words(name))
    return said <= BOX_SCALE_WORDS and not said.isdisjoint({"scale", "scales"})


def _is_bias(name: str) -> bool:
    return re.search(r"(^|[._])(bias|beta|b)([._]\d+)?$", name.lower()) is not None


def _is_norm(name: str) -> bool:
    return re.search(r"norm|(^|[._])lns?(\d|[._]|$)", name.lower()) is not None


def _stem(name: str) -> str:
    return re.sub(r"[._](weights?|bias|gamma|beta|w|b)(?=([._]\d+)?$)", "", name, flags=re.IGNORECASE)


def _in_order(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: [part.zfill(12) for part in re.split(r"(\d+)", name)])


def without_prefix(tensors: dict[str, T]) -> dict[str, T]:
    """Wrappers put the same path before every name, and it could be mistaken for a hint."""
    prefix = os.path.commonprefix(list(tensors)).rpartition(".")[0]  # noqa: RUF071
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in tensors.items()}


def _without_unit_kernel(tensor: np.ndarray) -> np.ndarray:
    return tensor.reshape(tensor.shape[:2]) if tensor.ndim > 2 and set(tensor.shape[2:]) == {1} else tensor
