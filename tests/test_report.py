"""The JSON, JUnit and Markdown forms of a report, and the workflow that shows them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
import yaml
from markdown_it import MarkdownIt
from marks import need
from parity_cases import HOSTILE, check_named, edited_copy, flags, write_set

import hcompile
from hcompile.settings import describe_settings
from hcompile.terminal import plain
from hcompile.verify.render import markdown_table, render_junit, render_text
from hcompile.verify.report import Report

WORKFLOW = Path(__file__).parents[1] / "docs/parity.yml"


@pytest.fixture(scope="module")
def failed(tiny, tmp_path_factory):
    """A 2-bit head on two sets with hostile names: the report, and its folder."""
    folder = tmp_path_factory.mktemp("failed")
    sets = [write_set(tiny, folder / name, 16, seed, HOSTILE) for seed, name in enumerate(["<b>*a*|", "b"], start=3)]
    options = {name: [each[name] for each in sets] for name in sets[0]} | {"activation": "gelu", "weight_bits": 2}
    return hcompile.verify_head(tiny / "model.pt", folder / "out", heads="integer,onnx", **options), folder / "out"


def parsed(markdown):
    """Every kind of token, and the text of each paragraph or cell."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    kinds = {token.type for block in blocks for token in [block, *(block.children or ())]}
    return kinds, ["".join(token.content for token in block.children) for block in blocks if block.type == "inline"]


def test_json_reads_back_as_the_report(failed):
    report, folder = failed
    assert msgspec.json.decode((folder / "report.json").read_bytes(), type=Report) == report
    assert report.sets[0].class_names == HOSTILE


def test_the_same_run_writes_the_same_bytes(tiny, tmp_path):
    data = write_set(tiny, tmp_path, 4)
    for name in "ab":
        hcompile.verify_head(tiny / "onnx", tmp_path / name, **data)
    first, second = ({each.name: each.read_bytes() for each in (tmp_path / name).iterdir()} for name in "ab")
    assert first == second


def test_junit_has_a_case_for_each_check(failed):
    report, folder = failed
    suites = ElementTree.parse(folder / "junit.xml").getroot().findall("testsuite")
    for suite, own in zip(suites, report.sets, strict=True):
        assert suite.get("name") == own.name
        assert [case.get("name") for case in suite] == [check.name for check in own.checks]
        messages = [each.get("message") for each in suite.iter("failure")]
        assert messages == [check.detail for check in own.checks if check.verdict == "fail"] != []
        assert (suite.get("tests"), suite.get("failures")) == (str(len(own.checks)), str(len(messages)))


@pytest.mark.parametrize(("strict", "tag"), [(False, "skipped"), (True, "failure")])
def test_junit_skips_what_is_unproven_unless_strict(tiny, strict, tag):
    report = hcompile.verify_head(tiny / "onnx", features=tiny / "features.npy", limit=2)
    report.sets[0].checks[-1].detail = hostile = "".join(HOSTILE) + "\ufffe\ud800"
    root = ElementTree.fromstring(render_junit(report, strict))
    assert [(each.tag, each.get("message")) for each in root.iterfind(".//*[@message]")] == [(tag, plain(hostile))]


def test_names_stay_text_in_markdown(failed):
    report, folder = failed
    kinds, texts = parsed((folder / "summary.md").read_text("utf-8"))
    assert not {kind for kind in kinds if kind.startswith(("html", "link", "image", "code", "em_", "s_"))}
    assert texts[0] == "Parity: fail" and report.sets[0].name in texts
    assert all(plain(note) in texts for each in report.sets for note in each.notes)
    assert sum(plain(name) in " ".join(texts) for name in HOSTILE) >= 5
    cells = [plain(name) for name in HOSTILE]
    assert parsed(markdown_table([HOSTILE, HOSTILE]))[1] == cells + cells


def test_every_form_says_where_the_settings_came_from(failed):
    report, folder = failed
    lines = describe_settings(report.sets[0].settings, report.sets[0].provenance)
    assert lines[0].startswith("given: ") and "activation gelu" in lines[0] and "backbone: " in lines[-1]
    assert set(lines) <= set(parsed((folder / "summary.md").read_text("utf-8"))[1])
    assert all(line in (folder / "report.html").read_text("utf-8") for line in lines)
    assert "activation" in json.loads((folder / "report.json").read_text())["sets"][0]["provenance"]["given"]


def test_a_report_without_the_measures_at_detections_serves_as_a_baseline(tiny, tmp_path):
    data = write_set(tiny, tmp_path, 4)
    old = msgspec.to_builtins(hcompile.verify_head(tiny / "onnx", **data))
    sample = json.loads((Path(__file__).with_name("formats") / "v1/report.json").read_text())["sets"][0]
    old["sets"][0] = {key: old["sets"][0][key] for key in sample}
    for head in (old["sets"][0]["heads"][name] for name in ("integer", "onnx")):
        head["agreement"] = {key: head["agreement"][key] for key in sample["heads"]["onnx"]["agreement"]}
    (tmp_path / "old.json").write_text(json.dumps(old))
    check = check_named(hcompile.verify_head(tiny / "onnx", **data, baseline=tmp_path / "old.json"), "baseline")
    assert check.verdict == "pass" and "class logit error" in check.detail and "box shift" not in check.detail


def test_names_cannot_drive_the_terminal(failed):
    text = render_text(failed[0])
    assert "\\x1b[31m" in text and all(line.isprintable() for line in text.split("\n"))


def test_actionlint_accepts_the_workflow():
    need("actionlint")
    result = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.slow
def test_the_workflow_fails_an_edited_head_and_still_summarises(tiny, tmp_path):
    need("bash")
    workflow, data = yaml.safe_load(WORKFLOW.read_text()), write_set(tiny, tmp_path, 4)
    paths = [WORKFLOW.parents[1], edited_copy(tiny / "onnx", tmp_path / "head"), tiny / "model.pt", *data.values()]
    variables = os.environ | dict(zip(workflow["env"], map(str, paths), strict=True))
    variables |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(tmp_path / "job.md")}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    steps = {step.get("name"): step.get("run") for step in workflow["jobs"]["parity"]["steps"]}
    runs = [
        subprocess.run(["bash", "-ec", steps[name]], env=variables, timeout=300) for name in ("Verify", "Summarise")
    ]
    assert [each.returncode for each in runs] == [1, 0]
    assert (tmp_path / "job.md").read_text().startswith("# Parity: fail")


def test_names_that_are_not_unicode_still_give_reports(command, tiny, tmp_path):
    data = write_set(tiny, tmp_path / "\udce9", 2, names=[f"\ud800{k}" for k in range(len(HOSTILE))])
    data["annotations"].write_text(data["annotations"].read_text().replace("0.png", "\\udce9.png"))
    status, printed, error = command("verify", edited_copy(tiny / "onnx", tmp_path / "head"), *flags(data))
    assert status == 1 and "first in image \\udce9.png" in printed, error
    assert json.loads((tmp_path / "parity/report.json").read_text())["verdict"] == "fail"
