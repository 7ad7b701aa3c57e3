import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from faults import contents, full_disk, python, refused_cheaply

from hcompile import InputError, outputs
from hcompile.files import read_json, write_json
from hcompile.outputs import replacing_file, replacing_folder

STALLED_WRITER = """
import sys
from pathlib import Path
from hcompile.outputs import replacing_folder

def stall():
    print("ready", flush=True)
    sys.stdin.read()

if sys.argv[2] == "between the renames":
    rename = Path.rename
    Path.rename = lambda *paths: (rename(*paths), stall())
with replacing_folder(Path(sys.argv[1]), "result") as draft:
    (draft / "a").write_text("new")
    if sys.argv[2] == "while writing":
        stall()
"""


def write(folder, kind="result", **texts):
    with replacing_folder(folder, kind) as draft:
        for name, text in texts.items():
            (draft / name).write_text(text)


@pytest.fixture
def earlier(tmp_path):
    write(tmp_path / "out", a="old", b="old")
    return contents(tmp_path)


def test_a_new_result_replaces_all_of_the_old_and_keeps_its_permissions(tmp_path, earlier):
    (tmp_path / "out/__pycache__").mkdir()
    (tmp_path / "out/__pycache__/a.pyc").touch()
    (tmp_path / "out").chmod(0o700)
    write(tmp_path / "out", a="new")
    assert sorted(contents(tmp_path)) == ["out", "out/.hcompile-files", "out/a"]
    assert (tmp_path / "out/a").read_text() == "new" and (tmp_path / "out").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("stranger", ["notes.txt", ".git/HEAD", "deep/er/a"])
def test_someone_elses_file_is_never_removed(tmp_path, earlier, stranger):
    (tmp_path / "out" / stranger).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "out" / stranger).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=stranger):
        write(tmp_path / "out", a="new")
    assert contents(tmp_path) == before


def test_nor_one_that_arrives_meanwhile(tmp_path, earlier):
    with pytest.raises(InputError, match="late"), replacing_folder(tmp_path / "out", "result"):
        (tmp_path / "out/late").write_text("mine")
    assert contents(tmp_path) == earlier | {"out/late": b"mine"}


def test_other_kinds_of_result_files_and_the_current_folder_are_refused(tmp_path, earlier, monkeypatch):
    monkeypatch.chdir(tmp_path / "out")
    for folder, kind, message in [
        (tmp_path / "out", "report", "did not write"),
        (tmp_path / "out/a", "result", "is a file"),
        (tmp_path / "out/a/below", "result", "out/a"),
        (Path(), "result", "current folder"),
        (tmp_path / ("long" * 100), "result", "too long"),
    ]:
        with pytest.raises(InputError, match=message):
            write(folder, kind, a="new")
    assert contents(tmp_path) == earlier


def test_a_link_to_a_folder_stays_a_link(tmp_path, earlier):
    (tmp_path / "link").symlink_to("out")
    write(tmp_path / "link", a="new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "out/a").read_text() == "new"


def test_a_full_disk_leaves_the_earlier_result(tmp_path, earlier):
    with pytest.raises(InputError, match=r"cannot write .*out"), full_disk():
        write(tmp_path / "out", a="new", b="x" * 10_000)
    with pytest.raises(InputError, match="cannot write"), full_disk(), replacing_file(tmp_path / "out/a") as draft:
        draft.write_text("x" * 10_000)
    assert contents(tmp_path) == earlier


@pytest.mark.parametrize("moment", ["while writing", "between the renames"])
def test_the_next_run_clears_up_after_a_killed_one(tmp_path, earlier, moment):
    with python(STALLED_WRITER, tmp_path / "out", moment) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGKILL)
        process.wait()
    with pytest.raises(KeyboardInterrupt), replacing_folder(tmp_path / "out", "result"):
        raise KeyboardInterrupt
    assert contents(tmp_path) == earlier


def test_a_second_run_gives_up_and_the_first_finishes(tmp_path, earlier, monkeypatch):
    monkeypatch.setattr(outputs, "PATIENCE", 0.1)
    with python(STALLED_WRITER, tmp_path / "out", "while writing") as process:
        assert process.stdout.readline() == "ready\n"
        with pytest.raises(InputError, match="another run is writing"):
            write(tmp_path / "out", a="second")
        assert process.communicate() == ("", "")
    assert (tmp_path / "out/a").read_text() == "new" and os.listdir(tmp_path) == ["out"]  # noqa: PTH208


def test_runs_that_race_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: write(tmp_path / "out", **{f"f{n}": str(k) for n in range(20)}), range(12)))
    texts = [path.read_text() for path in (tmp_path / "out").glob("f*")]
    assert len(texts) == 20 and len(set(texts)) == 1 and len(contents(tmp_path)) == 22


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.json").write_text('[\n"é猫"\n]', encoding, newline="\r\n")
    assert read_json(tmp_path / "a.json") == ["é猫"]


def test_json_past_the_limits_or_in_a_legacy_encoding_is_refused(tmp_path):
    path = tmp_path / "a.json"
    for content, message in [(b"[" * 10**6, "nested too deeply"), (b"9" * 10**6, "digits"), (b'["\xe9"]', "as UTF-8")]:
        path.write_bytes(content)
        with refused_cheaply(message):
            read_json(path)
    os.truncate(path, 1 << 33)
    with refused_cheaply("larger than 256 MiB"):
        read_json(path)


def test_a_name_that_is_not_unicode_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="not valid Unicode"):
        write_json(tmp_path / "a.json", [os.fsdecode(b"caf\xe9.jpg")])
