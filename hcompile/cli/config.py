"""Options from hcompile.toml, or from [tool.hcompile] in pyproject.toml, in the current folder."""

import difflib
from pathlib import Path
from typing import Any

import msgspec

from hcompile.cli.commands import SUMMARIES
from hcompile.cli.options import make_parser
from hcompile.errors import InputError, reading


def configured(command: str) -> dict[str, Any]:
    """Top-level keys serve every command that has such an option, bar `output`; a command's own table overrides."""
    path, content = _read()
    parser = make_parser(command)
    shared = {key.replace("-", "_"): value for key, value in content.items() if not _is_table(key, value)}
    own = (
        {key.replace("-", "_"): value for key, value in content[command].items()}
        if _is_table(command, content.get(command))
        else {}
    )
    every_option = {name for each in SUMMARIES for name in make_parser(each).options} if shared else set()
    for names, known in ((shared, every_option), (own, set(parser.options))):
        for name in names.keys() - known:
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            raise InputError(f"{path}: there is no option {name}{hint}")
    if command != "compile":
        shared = {name: value for name, value in shared.items() if name not in ("output", "target")}
    options = {name: value for name, value in (shared | own).items() if name in parser.options}
    for name, value in options.items():
        action = parser.options[name]
        if name in ("grid", "heads"):
            continue  # these are lists or text, and are checked where they are read
        several = action.nargs == "*" or type(action).__name__ == "_AppendAction"
        one: Any = bool if action.const else action.type or str
        with reading(f"{name} in {path}", msgspec.ValidationError):
            text = str(value) if one is str and type(value) in (int, float) else value
            options[name] = msgspec.convert(text, one | list[one | float] if several else one, strict=False)
    return options


def _is_table(key: str, value: object) -> bool:
    return key in SUMMARIES and isinstance(value, dict)


def _read() -> tuple[Path, dict[str, Any]]:
    for path in (Path("hcompile.toml"), Path("pyproject.toml")):
        if path.is_file():
            with reading(path, msgspec.MsgspecError, AttributeError, TypeError):
                content = msgspec.toml.decode(path.read_text("utf-8-sig"))
                own = content if path.name == "hcompile.toml" else {}
                return path, dict(content.get("tool", {}).get("hcompile", own))
    return path, {}
