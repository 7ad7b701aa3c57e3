from pathlib import Path

import pytest
from faults import refusal, refused_cheaply

from hcompile.cli.config import configured
from hcompile.cli.options import get_command
from hcompile.runtime.artifact import read_artifact

TEXT = """
model = 'héad.pt'  # a comment
target = "lava"
output = "built"
grid = [8, 12]
max-drop = 0.02
score_threshold = "0.1"
features = "val.npy"
backbone = "name"
limit = 50
[TABLE]
limit = "7"
strict = true
heads = ["float", "onnx"]
"""
SHARED = {"model": "héad.pt", "grid": (8, 12), "score_threshold": "0.1", "backbone": "name"}


@pytest.fixture
def received(command, monkeypatch):
    """The options that a command line hands to its command."""

    def run(name, *arguments):
        options = {}
        monkeypatch.setattr(get_command(name), "run", lambda **given: options.update(given) or 0)
        assert command(name, *arguments) == (0, "", "")
        return options

    return run


@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}])
@pytest.mark.parametrize(
    ("name", "start", "table"),
    [
        ("hcompile.toml", "", "verify"),
        ("hcompile.toml", "[tool.hcompile]", "tool.hcompile.verify"),
        ("pyproject.toml", "[project]\nname = 'x'\n[tool.ruff]\n[tool.hcompile]", "tool.hcompile.verify"),
    ],
)
def test_each_command_gets_its_own_options(received, name, start, table, saving):
    Path(name).write_text(start + TEXT.replace("TABLE", table), **{"encoding": "utf-8"} | saving)
    assert received("compile") == SHARED | {"target": "lava", "output": "built"}
    own = {"limit": 7, "strict": True, "heads": ["float", "onnx"], "max_drop": "0.02", "features": "val.npy"}
    assert received("verify") == SHARED | own
    assert received("run") == {"folder": "built", "features": "val.npy", "backbone": "name", "limit": 50}
    assert received("train")["output"] == received("fit")["output"] == "héad.pt"


def test_what_is_typed_wins_and_hcompile_toml_comes_before_pyproject(received):
    Path("pyproject.toml").write_text("[tool.hcompile]\nstride = 4")
    Path("hcompile.toml").write_text(TEXT.replace("TABLE", "verify"))
    options = received("compile", "--grid", "5", "other.pt")
    assert (options["grid"], options["model"], "stride" in options) == ("5", "other.pt", False)


def test_another_model_or_target_does_not_replace_the_files_output(received):
    Path("hcompile.toml").write_text(TEXT.replace("TABLE", "verify"))
    Path("built").mkdir()
    assert received("compile", "héad.pt", "--target", "lava")["output"] == "built"
    assert not any("output" in received("compile", *typed) for typed in (["--target", "c"], ["other.pt"], ["built"]))


def test_typed_images_are_not_passed_over_for_configured_features(received):
    Path("hcompile.toml").write_text(TEXT.replace("TABLE", "verify"))
    assert "features" not in received("run", "--images", "new")
    assert "features" not in received("verify", "--images", "new")


def test_a_file_alone_drives_a_compile_and_a_second_target_from_its_result(tiny, command):
    options = {"model": tiny / "model.pt", "calib": tiny / "calib.npy", "activation": "gelu", "output": "built"}
    Path("hcompile.toml").write_text("".join(f"{name} = '{value}'\n" for name, value in options.items()) + "stride = 8")
    assert command("--target", "onnx-int8")[0] == command("built", "--target", "onnx-int8", "-o", "again")[0] == 0
    manifest = read_artifact(Path("again")).manifest
    assert (manifest.settings.stride, len(manifest.calibration)) == (8, 12)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("activaton = 'gelu'", "no option activaton; did you mean activation?"),
        ("[run]\nstrict = true", "[run]: there is no option strict"),
        ("[verfy]\nlimit = 3", "no option verfy"),
        ("max-drop = 1\nmax_drop = 2", "set twice"),
        ("limit = 2.5", "limit in hcompile.toml"),
        ("strict = 'perhaps'", "strict in hcompile.toml"),
        ("heads = 3", "heads in hcompile.toml"),
        ("model = [['a']]", "model in hcompile.toml"),
        ('model = "a\\u0000"', "model in hcompile.toml"),
        ("model = model.pt", "line 1"),
        ('model = "C:\\heads\\model.pt"', "line 1"),
        ("limit = 1\n[tool.hcompile]\nlimit = 2", "no option tool"),
    ],
)
def test_a_faulty_file_is_refused_by_cause(command, text, cause):
    Path("hcompile.toml").write_text(text)
    assert cause in refusal(command("verify"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 9000, "nested too deeply"),
        ("a" + ".a" * 30_000 + " = 1", "nested too deeply"),
        ("#" * 2**21, "MiB"),
    ],
    ids=["arrays", "keys", "long"],
)
def test_a_deep_or_long_file_is_refused(command, text, message):
    Path("hcompile.toml").write_text(text)
    with refused_cheaply(message):
        configured("compile")
