"""docs/commands.md against the commands and functions themselves. To rewrite its tables: python THIS_FILE"""

import inspect
import re
from pathlib import Path

import pytest
from pages import examples

import hcompile
from hcompile.cli.commands import SUMMARIES
from hcompile.cli.config import configured
from hcompile.cli.options import make_parser
from hcompile.runtime.loader import CompiledHead
from hcompile.settings import Settings

PAGE = Path(__file__).parents[1] / "docs/commands.md"
FUNCTIONS = {name: getattr(hcompile, name) for name in hcompile._HOMES}


def table(*rows):
    rows = (rows[0], ["---"] * len(rows[0]), *rows[1:])
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def option_table(actions):
    rows = [
        (" ".join([", ".join(each.option_strings), each.metavar or ""]).strip(), each.help % ()) for each in actions
    ]
    return table(("option", "meaning"), *((f"`{spelling}`", meaning) for spelling, meaning in rows))


def command_block(command):
    parser = make_parser(command)
    parts = [option_table(action for name, action in parser.options.items() if name not in parser.setting_names)]
    if settings := parser.setting_names:
        listed = ", ".join(f"`{parser.options[name].option_strings[0]}`" for name in settings)
        parts.append(f"[Settings](#settings): {'all' if len(settings) == len(Settings.__struct_fields__) else listed}.")
    return "\n\n".join([*parts, parser.epilog or ""]).strip()


def signature(name, function):
    full = inspect.signature(function)
    bare = full.replace(
        parameters=[each.replace(annotation=each.empty) for each in full.parameters.values()],
        return_annotation=full.empty,
    )
    return f"`{name}{bare}`", inspect.getdoc(function).partition("\n\n")[0].replace("\n", " ")


def blocks():
    options = make_parser("compile").options
    return {
        "commands": table(("command", "job"), *((f"[`{name}`](#{name})", job) for name, job in SUMMARIES.items())),
        "settings": option_table(options[name] for name in Settings.__struct_fields__),
        "functions": table(("function", "job"), *(signature(*each) for each in FUNCTIONS.items())),
        **{command: command_block(command) for command in SUMMARIES},
    }


def refreshed(text):
    for name, block in blocks().items():
        before, rest = text.split(f"<!-- {name} -->")
        text = f"{before}<!-- {name} -->\n{block}\n<!-- /{name} -->{rest.split(f'<!-- /{name} -->')[1]}"
    return text


def test_every_command_option_and_function_is_listed_as_it_is():
    assert PAGE.read_text() == refreshed(PAGE.read_text()), f"run: python {__file__}"


def test_every_method_of_a_loaded_head_is_named():
    assert [n for n in vars(CompiledHead) if n[0] != "_" and not re.search(rf"head\.{n}[(.]", PAGE.read_text())] == []


@pytest.mark.parametrize("line", [line for block in examples(PAGE, "sh") for line in block.splitlines()])
def test_the_example_commands_parse(line):
    words = line.partition("#")[0].split()[1:]
    named = words[0] in SUMMARIES
    assert vars(make_parser(words[0] if named else "compile").parse_intermixed_args(words[named:]))


def test_the_example_configuration_is_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hcompile.toml").write_text(*examples(PAGE, "toml"))
    assert configured("compile")["target"] == "onnx-int8" and configured("verify")["max_drop"] == "2%"


def test_the_python_example_runs(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("model.pt", "calib.npy", "features.npy"):
        Path(name).symlink_to(tiny / name)
    exec(*examples(PAGE, "python"), {})
    assert capsys.readouterr().out.startswith("class ")


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
