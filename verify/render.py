"""A report as terminal text, Markdown and JUnit XML, and the folder that holds every form."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from hcompile.files import write_json
from hcompile.outputs import check_replaceable, replacing_folder
from hcompile.settings import describe_settings
from hcompile.terminal import format_table, plain
from hcompile.verify.page import render_page
from hcompile.verify.parity import Evidence
from hcompile.verify.report import Report
from hcompile.verify.tables import Table, domain_table, set_tables

KIND = "report"


def check_output(folder: Path) -> None:
    check_replaceable(folder, KIND)


def write_reports(report: Report, evidence: Sequence[Evidence], strict: bool, folder: Path) -> None:
    with replacing_folder(folder, KIND) as draft:
        write_json(draft / "report.json", report)
        (draft / "summary.md").write_text(render_markdown(report), "utf-8")
        (draft / "junit.xml").write_bytes(render_junit(report, strict))
        (draft / "report.html").write_text(render_page(report, evidence), "utf-8")


def render_text(report: Report) -> str:
    blocks = []
    for each in report.sets:
        lines = [f"{check.verdict.upper():9}{plain(check.detail)}" for check in each.checks] + [*map(plain, each.notes)]
        blocks += [f"{plain(each.name)}: {each.images} images", *map(format_table, set_tables(each)), "\n".join(lines)]
    if len(report.sets) > 1:
        blocks.append(format_table(domain_table(report)))
    return "\n\n".join([*blocks, f"verdict: {report.verdict}"])


def render_markdown(report: Report) -> str:
    blocks = [f"# Parity: {report.verdict}"]
    if len(report.sets) > 1:
        blocks.append(markdown_table(domain_table(report)))
    for each in report.sets:
        lines = [f"- **{check.verdict}**: {_literal(check.detail)}" for check in each.checks]
        lines += [f"- {_literal(note)}" for note in (*each.notes, *describe_settings(each.settings, each.provenance))]
        blocks += [
            f"## {_literal(each.name)}: {each.images} images",
            *map(markdown_table, set_tables(each)),
            "\n".join(lines),
        ]
    return "\n\n".join(blocks) + "\n"


def render_junit(report: Report, strict: bool) -> bytes:
    outcomes = {"fail": "failure", "unproven": "failure" if strict else "skipped"}
    root = ElementTree.Element("testsuites", name="hcompile")
    for each in report.sets:
        tags = [outcomes.get(check.verdict) for check in each.checks]
        counts = {
            "tests": str(len(tags)),
            "failures": str(tags.count("failure")),
            "skipped": str(tags.count("skipped")),
        }
        suite = ElementTree.SubElement(root, "testsuite", {"name": plain(each.name), "errors": "0", **counts})
        for check, tag in zip(each.checks, tags, strict=True):
            case = ElementTree.SubElement(suite, "testcase", classname=plain(each.name), name=check.name)
            if tag:
                ElementTree.SubElement(case, tag, message=plain(check.detail))
            ElementTree.SubElement(case, "system-out").text = plain(check.detail)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def _literal(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~!$@]|:(?=\S)|(?<=www)\.)", r"\\\1", plain(text))


def markdown_table(table: Table) -> str:
    rows = [[_literal(cell) for cell in row] for row in table]
    rows.insert(1, ["---", *["---:"] * (len(table[0]) - 1)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
