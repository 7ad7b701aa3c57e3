"""Options from hcompile.toml, or from [tool.hcompile] in pyproject.toml, in the current folder."""

import argparse
from pathlib import Path
from typing import Annotated, Any

import msgspec

from hcompile.cli.commands import SUMMARIES
from hcompile.cli.options import make_parser
from hcompile.errors import InputError, did_you_mean, reading

COMPILE_ONLY = ("output", "target")
LINKS = {"train": {"output": "model"}, "fit": {"output": "model"}, "run": {"folder": "output"}}
MAX_DOTS = 1000  # in one line

Text = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
# Text on the command line, but more naturally lists in a file.
LISTS: dict[str, Any] = {"heads": Text | list[Text]}
LISTS |= dict.fromkeys(("grid", "image_size"), Text | int | tuple[int, int])
LISTS |= dict.fromkeys(("mean", "deviation"), Text | float | list[float])


def with_configured(command: str, typed: dict[str, Any]) -> dict[str, Any]:
    config = configured(command)
    typed = {name: value for name, value in typed.items() if value != []}
    models = typed.get("model", [])
    is_compiled = any(Path(model).is_dir() for model in (models if isinstance(models, list) else [models]))
    if is_compiled:
        # The file's calibration data and class names went into that folder when it was compiled.
        config = {name: value for name, value in config.items() if name not in ("calib", "classes")}
    differs = any(name in config and typed.get(name, config[name]) != config[name] for name in ("model", "target"))
    if command == "compile" and (is_compiled or differs):
        config.pop("output", None)  # that folder is for the file's own model and target
    if "images" in typed and "backbone" in config | typed:
        config.pop("features", None)  # or stored features of other images would stand in for these
    return config | typed


def configured(command: str) -> dict[str, Any]:
    """Top-level keys serve every command that has such an option; a command's own table overrides them."""
    path, content = _read()
    if not content:
        return {}
    known = {name: make_parser(name).options for name in SUMMARIES}
    tables = {key: value for key, value in content.items() if key in SUMMARIES and isinstance(value, dict)}
    shared = {key: value for key, value in content.items() if key not in tables}
    shared = _spelled(shared, {name for options in known.values() for name in options}, str(path))
    tables = {name: _spelled(table, set(known[name]), f"{path}, [{name}]") for name, table in tables.items()}
    # So that each command finds what the one before it wrote.
    compiled = shared | tables.get("compile", {})
    linked = {name: compiled[source] for name, source in LINKS.get(command, {}).items() if source in compiled}
    if command != "compile":
        shared = {name: value for name, value in shared.items() if name not in COMPILE_ONLY}
    options = {}
    for name, value in (linked | shared | tables.get(command, {})).items():
        if action := known[command].get(name):
            with reading(f"{name} in {path}", msgspec.ValidationError):
                options[name] = _converted(value, action)
    return options


def _spelled(table: dict[str, Any], known: set[str], where: str) -> dict[str, Any]:
    """max-drop or max_drop."""
    options: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in known:
            raise InputError(f"{where}: there is no option {key}{did_you_mean(name, known)}")
        if name in options:
            raise InputError(f"{where}: {key} is set twice")
        options[name] = value
    return options


def _converted(value: object, action: argparse.Action) -> Any:
    """What the parser would have made of it."""
    if action.dest in LISTS:
        return msgspec.convert(value, LISTS[action.dest])
    if isinstance(value, list) and (action.nargs in ("*", "+") or isinstance(action, argparse._AppendAction)):
        return [_scalar(each, action) for each in value]
    return _scalar(value, action)


def _scalar(value: object, action: argparse.Action) -> Any:
    kind: Any = bool if action.nargs == 0 else action.type or Text
    value = msgspec.convert(str(value) if type(value) in (int, float) else value, kind, strict=False)
    if action.choices and value not in action.choices:
        raise ValueError(f"{value!r} is not one of {', '.join(map(str, action.choices))}")
    return value


def _read() -> tuple[Path, dict[str, Any]]:
    own, project = Path("hcompile.toml"), Path("pyproject.toml")
    path = own if own.is_file() else project
    if not path.is_file():
        return path, {}

    from hcompile.files import read_text

    with reading(path, msgspec.MsgspecError):
        text = read_text(path)
        # The parser's memory grows with the square of a dotted key's length.
        if any(line.count(".") > MAX_DOTS for line in text.splitlines()):
            raise RecursionError
        content = msgspec.toml.decode(text)
        if path == project or content.keys() == {"tool"}:
            content = msgspec.convert(content.get("tool", {}), dict).get("hcompile", {} if path == project else content)
        return path, msgspec.convert(content, dict)
