"""Works out what each tensor of a state dict is for, from shapes first and names second."""

import itertools
import os
import re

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


def assign_roles(tensors: dict[str, np.ndarray]) -> Layers:
    tensors = {name: _without_unit_kernel(tensor) for name, tensor in _without_prefix(tensors).items()}
    for name, tensor in tensors.items():
        if tensor.ndim > 2 or not tensor.size:
            raise InputError(f"tensor {name} {list(tensor.shape)} has no place in a known head; {OTHER_HEADS}")
    weights = {name: tensor for name, tensor in tensors.items() if not _is_bias(name)}
    biases = {_stem(name): name for name in tensors if _is_bias(name)}
    vectors = [name for name, tensor in weights.items() if tensor.squeeze().ndim < 2]
    scales = _in_order([name for name in vectors if _is_box_scale(name)])
    norms = _in_order([name for name in vectors if _is_norm(name)])
    if branch := next((n for n in norms if any(_hinted(n, role) for role in HINTS)), None):
        raise InputError(f"the norm {branch} is named for one branch or layer, but a known head has one norm a band")
    if other := next((n for n in norms if any(re.match(OTHER_NORMS, word) for word in _words(n))), None):
        raise InputError(f"the norm {other} is not named as a LayerNorm, which a known head has; {OTHER_HEADS}")
    others = {name: weights[name] for name in sorted(weights.keys() - {*scales, *norms})}
    matrices = {name: np.atleast_2d(t) for name, t in others.items() if t.ndim == 2 or _hinted(name, "centerness")}
    assigned = _assign_matrices({name: matrix.shape for name, matrix in matrices.items()})
    trunk = assigned.get("project", "")
    if re.search(r"\.\d+$", _stem(trunk)):
        raise InputError(
            f"tensor {trunk} is one layer of a sequence, so an activation may follow it; "
            f"if none does, name it project.weight; {OTHER_HEADS}"
        )
    if trunk and _stem(trunk) in biases and not _hinted(trunk, "project"):
        raise InputError(
            f"tensor {trunk} has a bias, so an activation may follow it; if none does, put proj in its name"
        )

    if (hidden := assigned.get("hidden")) and not _hinted(hidden, "boxes") and len(set(matrices[hidden].shape)) == 1:
        raise InputError(f"tensor {hidden} may serve every output; if it serves the boxes alone, put reg in its name")

    used = set(scales)

    def layer(name: str, weight: np.ndarray, needs_bias: bool) -> Layer:
        bias_name = biases.get(_stem(name))
        if bias_name is None and needs_bias:
            raise InputError(f"tensor {name} has no bias beside it; if it was trained without one, add one of zeros")
        bias = np.zeros(len(weight)) if bias_name is None else tensors[bias_name].ravel()
        if bias.shape != weight.shape[:1]:
            raise InputError(f"tensor {bias_name} has {bias.size} values, but {name} has {len(weight)} rows")
        used.update({name, bias_name or name})
        return Layer(_stem(name), weight, bias)

    layers = {role: layer(name, matrices[name], role != "project") for role, name in assigned.items()}
    roles = Layers(
        layers["classes"],
        layers["boxes"],
        layers["centerness"],
        layers.get("hidden"),
        layers.get("project"),
        [layer(name, weights[name].ravel(), needs_bias=True) for name in norms],
        np.concatenate([weights[name].ravel() for name in scales]) if scales else None,
    )
    if unexplained := sorted(set(tensors) - used):
        raise InputError(f"tensor {unexplained[0]} has no place in a known head; remove it if the head does not use it")
    for norm in roles.norms:
        if len(norm.weight) != roles.channels:
            raise InputError(f"the norm {norm.name} has {len(norm.weight)} channels, but the head has {roles.channels}")
    return roles


def _assign_matrices(shapes: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """The one assignment whose shapes fit, or among several, the one that the names support best."""
    listed = ", ".join(f"{name} {list(shape)}" for name, shape in itertools.islice(shapes.items(), 8)) or "none"
    fits = []
    for roles in itertools.permutations(HINTS, len(shapes)) if len(shapes) <= MAX_MATRICES else ():
        assigned = dict(zip(roles, shapes, strict=True))
        if _shapes_fit({role: shapes[name] for role, name in assigned.items()}) and not _contradicts(assigned):
            fits.append((sum(_hinted(name, role) for role, name in assigned.items()), assigned))
    if not fits:
        missing = [role for role in ("classes", "boxes", "centerness") if not any(_hinted(n, role) for n in shapes)]
        cause = f"it has no weights for {missing[0]}" if len(missing) == 1 else "it is not a head that hcompile knows"
        expected = "class [K, C], box [4, C] and centerness [1, C] weights"
        raise InputError(f"{cause}: expected {expected}, found {listed}; {OTHER_HEADS}")
    best = [assigned for support, assigned in fits if support == max(support for support, _ in fits)]
    if len(best) > 1:
        unclear = sorted(name for role, name in best[0].items() if best[1].get(role) != name)
        raise InputError(f"shapes cannot tell {' from '.join(unclear)}; put cls, reg or ctr in their names")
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


def _contradicts(assigned: dict[str, str]) -> bool:
    return not all(_may_be(name, role) for role, name in assigned.items())


def _may_be(name: str, role: str) -> bool:
    hints = {each for each in HINTS if _hinted(name, each)}
    if role in ("hidden", "project") and hints & {"classes", "centerness"}:
        return False  # a layer of another branch
    if role == "project" and "boxes" in hints:
        return False
    if role not in ("hidden", "project") and "hidden" in _words(name):
        return False
    return role in hints or not hints


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _hinted(name: str, role: str) -> bool:
    return any(re.match(HINTS[role], word) for word in _words(name))


def _is_box_scale(name: str) -> bool:
    """A `logit_scale` or an `input_scale` is not."""
    words = set(_words(name))
    return words <= BOX_SCALE_WORDS and not words.isdisjoint({"scale", "scales"})


def _is_bias(name: str) -> bool:
    return re.search(r"(^|[._])(bias|beta|b)([._]\d+)?$", name.lower()) is not None


def _is_norm(name: str) -> bool:
    return re.search(r"norm|(^|[._])lns?(\d|[._]|$)", name.lower()) is not None


def _stem(name: str) -> str:
    return re.sub(r"[._](weights?|bias|gamma|beta|w|b)(?=([._]\d+)?$)", "", name, flags=re.IGNORECASE)


def _in_order(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: [part.zfill(12) for part in re.split(r"(\d+)", name)])


def _without_prefix(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Wrappers put the same path before every name, and it could be mistaken for a hint."""
    prefix = os.path.commonprefix(list(tensors)).rpartition(".")[0]  # noqa: RUF071
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in tensors.items()}


def _without_unit_kernel(tensor: np.ndarray) -> np.ndarray:
    return tensor.reshape(tensor.shape[:2]) if tensor.ndim > 2 and set(tensor.shape[2:]) == {1} else tensor
