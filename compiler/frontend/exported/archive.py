"""Reads a torch.export archive (.pt2). torch.export.load unpickles, so this reads only the JSON and the raw tensors."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
import torch

from hcompile.compiler.frontend.exported.calls import DTYPES, MAX_ELEMENTS, Call, Exported, Listing
from hcompile.errors import InputError, reading

MAX_BYTES = 2**29  # unpacked, of all that is read
SCHEMA_MAJOR = 8
BLOCKS = ("wrap_with_autocast", "wrap_with_set_grad_enabled")  # `with` blocks, which change no value that we compute
CONSTANT_KINDS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
DAMAGE = (zipfile.BadZipFile, zlib.error, LookupError, TypeError, AttributeError, RuntimeError, msgspec.MsgspecError)


def is_archive(path: Path) -> bool:
    """Whatever its name. torch.save's files are zips too."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/archive_format") for name in archive.namelist())
    except (OSError, ValueError, *DAMAGE):
        return False


def read_archive(source: Path | IO[bytes], label: object) -> Exported:
    with reading(f"{label} as a torch.export archive", *DAMAGE), zipfile.ZipFile(source) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        entries = {name: entry for name, entry in entries.items() if not name.startswith("data/sample_inputs/")}
        if sum(entry.file_size for entry in entries.values()) > MAX_BYTES:
            raise InputError(f"{label} unpacks to more than {MAX_BYTES >> 20} MB, which is the limit")
        models = [found[1] for name in entries if (found := re.fullmatch(r"models/(.*)\.json", name))]
        if len(models) > 1:
            raise InputError(f"{label} holds {len(models)} programs; save the head alone")
        if not models and not any(name.endswith((".pt", ".pkl")) for name in archive.namelist()):
            raise ValueError("it holds no program")
        tensors = {}
        for kind in ("weights", "constants"):
            index = entries.get(f"data/{kind}/{''.join(models)}_{kind}_config.json")
            described = json.loads(archive.read(index))["config"] if index else None
            if described is None or any(each["use_pickle"] for each in described.values()):
                raise InputError(
                    f"{label} holds pickled {kind}, and loading those would run their code; "
                    "export the head again with torch 2.9 or later, with plain tensors only"
                )
            for name, each in described.items():
                raw = archive.read(entries[f"data/{kind}/{each['path_name']}"])
                tensors[name] = _tensor(raw, each["tensor_meta"])
        program = json.loads(archive.read(entries[f"models/{models[0]}.json"]))
        if (major := program["schema_version"]["major"]) != SCHEMA_MAJOR:
            raise InputError(f"{label} has torch.export's schema {major}; this hcompile reads {SCHEMA_MAJOR}")
        return _exported(program["graph_module"], tensors, label)


def _tensor(raw: bytes, meta: dict[str, Any]) -> torch.Tensor:
    sizes, strides = ([each["as_int"] for each in meta[field]] for field in ("sizes", "strides"))
    if not raw:
        return torch.zeros(0, dtype=DTYPES[meta["dtype"]]).reshape(sizes)
    stored = torch.frombuffer(bytearray(raw), dtype=DTYPES[meta["dtype"]])
    tensor = stored.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    if tensor.numel() > MAX_ELEMENTS:
        raise ValueError(f"a tensor has more than {MAX_ELEMENTS:,} elements")
    return tensor


def _exported(module: dict[str, Any], stored: dict[str, torch.Tensor], label: object) -> Exported:
    graph, signature = module["graph"], module["signature"]
    tensors, inputs = {}, []
    for spec in signature["input_specs"]:
        ((kind, fields),) = spec.items()
        if kind in CONSTANT_KINDS:
            tensors[fields["arg"]["name"]] = stored[fields[CONSTANT_KINDS[kind]]]
        elif kind == "user_input" and "as_none" not in fields["arg"]:
            name = fields["arg"]["as_tensor"]["name"]
            inputs.append(_placeholder(name, graph["tensor_values"][name], label))
    if not inputs:
        raise InputError(f"{label} takes no tensor")
    if any("user_output" not in spec for spec in signature["output_specs"]):
        raise InputError(f"{label} changes its input or its own state as it runs; export it after .eval()")
    tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
    paths = _paths(tree, module.get("treespec_namedtuple_fields", {}))
    names: dict[str, Any] = {}
    calls = list(_calls(graph, names, ""))
    outputs = [(path, _name(each, names)) for path, each in zip(paths, graph["outputs"], strict=True) if _name(each)]
    return Exported(msgspec.convert({"inputs": inputs, "calls": calls, "outputs": outputs}, Listing), tensors)


def _placeholder(name: str, meta: dict[str, Any], label: object) -> dict[str, Any]:
    dtype = DTYPES[meta["dtype"]]
    kind = "float32" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")  # numpy has no bfloat16
    if not dtype.is_floating_point and dtype != torch.uint8:
        raise InputError(f"{label} takes {name} as {kind}, which is unsupported; an input must hold floats or uint8")
    return {"name": name, "shape": [size.get("as_int") for size in meta["sizes"]], "dtype": kind}


def _paths(tree: dict[str, Any], named_tuples: dict[str, Any]) -> Iterator[list[str]]:
    if tree["type"] is None:
        yield []
        return
    keys = range(len(tree["children_spec"]))
    if tree["type"] == "collections.namedtuple":
        keys = named_tuples[tree["context"]]["field_names"]
    elif tree["type"].lower().endswith("dict") or tree["type"].startswith("transformers."):
        keys = json.loads(tree["context"])
    for key, child in zip(keys, tree["children_spec"], strict=True):
        yield from ([str(key), *path] for path in _paths(child, named_tuples))


def _calls(graph: dict[str, Any], names: dict[str, Any], scope: str) -> Iterator[Call]:
    """A block's own graph is inlined, with `scope` before its names. `names` gains those that stand for others."""
    for number, node in enumerate(graph["nodes"]):
        if node["target"].rpartition(".")[2] in BLOCKS:
            given = [each["arg"] for each in node["inputs"]]
            at = ["as_graph" in each for each in given].index(True)
            inner, inner_scope = given[at]["as_graph"]["graph"], f"{scope}{number}:"
            for parameter, each in zip(inner["inputs"], given[at + 1 :], strict=True):
                names[f"{inner_scope}{_name(parameter)}"] = _argument(each, names, scope)
            yield from _calls(inner, names, inner_scope)
            for result, each in zip(node["outputs"], inner["outputs"], strict=False):
                names[f"{scope}{_name(result)}"] = _argument(each, names, inner_scope)
        elif node["outputs"]:  # those without are assertions
            yield _call(node, names, scope)


def _call(node: dict[str, Any], names: dict[str, Any], scope: str) -> Call:
    results: list[str | None] = []
    for each in node["outputs"]:
        results += [tensor["name"] for tensor in each["as_tensors"]] if "as_tensors" in each else [_name(each)]
    module = [*node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(","), ""][1]
    lines = re.findall(
        r'File "(?!.*[/\\]torch[/\\])(?:.*[/\\])?(.*)", (line \d+)', node["metadata"].get("stack_trace", "")
    )
    return Call(
        node["target"].removeprefix("torch.ops."),
        {each["name"]: _argument(each["arg"], names, scope) for each in node["inputs"]},
        [name and scope + name for name in results],
        "/".join(part for part in (module, results[0] if results else "") if part),
        ", ".join(lines[-1]) if lines else "",
    )


def _name(argument: dict[str, Any], names: dict[str, Any] | None = None) -> str | None:
    found = _argument(argument, names or {}, "")
    return found.get("ref") if isinstance(found, dict) else None


def _argument(argument: dict[str, Any], names: dict[str, Any], scope: str) -> Any:
    ((kind, value),) = argument.items()
    match kind:
        case "name" | "as_name":
            return names.get(scope + value, {"ref": scope + value})
        case "as_tensor" | "as_optional_tensor" | "as_sym_int" | "as_sym_bool" | "as_sym_float":
            return _argument(value, names, scope)
        case "as_tensors" | "as_optional_tensors" | "as_sym_ints" | "as_sym_floats":
            return [_argument(each, names, scope) for each in value]
        case "as_float":
            return {"float": str(value)}  # JSON has no infinity
        case "as_scalar_type":
            return {"dtype": value}
        case "as_memory_format":
            return {"memory_format": value}
        case "as_none" | "as_device" | "as_layout":
            return None
        case "as_int" | "as_ints" | "as_floats" | "as_bool" | "as_bools" | "as_string":
            return value
    return {"unknown": kind}
