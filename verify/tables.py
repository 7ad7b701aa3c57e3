"""The rows that the terminal, Markdown and HTML forms of a report share."""

import math

from hcompile.verify.report import HeadResult, Interval, Report, SetReport

Table = list[list[str]]  # the first row holds the headings


def percentage(value: float | None, digits: int = 2) -> str:
    return "-" if value is None or value < 0 else f"{100 * value:.{digits}f}"


def change(found: Interval | None) -> str:
    return f"{found.change:+.1%} ({found.low:+.1%}, {found.high:+.1%})" if found else "-"


def accuracy_table(report: SetReport) -> Table:
    rows = [["head", "mAP %", "AP50 %", "mAP change (99%)", "P %", "R %", "TP", "mismatches"]]
    for name, result in report.heads.items():
        point = result.operating_point
        at_point = (
            [percentage(point.precision, 1), percentage(point.recall, 1), str(point.true_positives)]
            if point
            else ["-"] * 3
        )
        figures = [percentage(result.mAP), percentage((result.coco or {}).get("AP50")), change(result.interval)]
        rows.append([name, *figures, *at_point, str(report.mismatches.get(name, "-"))])
    return rows


def agreement_table(report: SetReport) -> Table:
    """A head of gates has no class logits to compare, and a network's errors are in `output_table`."""
    rows = [["against float", "class error", "box error", "detections %", "decisions %", "positives % (of)"]]
    for name, result in report.heads.items():
        if (found := result.agreement) and found.decisions is not None:
            errors = [None if has_gates(report) else found.class_logit_error, found.box_log_error]
            shown = ["-" if error is None else f"{error:.4f}" for error in errors]
            decisions = percentage(math.floor(found.decisions * 1e6) / 1e6, 4)  # 100 only if all agree
            positives = f"{percentage(found.positive_decisions, 1)} ({found.positive_count})"
            rows.append([name, *shown, percentage(found.detections, 1), decisions, positives])
    is_network = any(each.agreement and each.agreement.outputs for each in report.heads.values())
    return [[row[0], *row[3:]] for row in rows] if is_network else rows


def output_table(report: SetReport) -> Table:
    rows = [["by output", "output", "error", "relative error", "worst channel"]]
    for name, result in report.heads.items():
        for each in result.agreement.outputs if result.agreement else ():
            rows.append([name, each.name, f"{each.error:.4g}", f"{each.relative:.4f}", f"{each.worst_channel:.4f}"])
    return rows


def detection_table(report: SetReport) -> Table:
    rows = [["at detections", "score error", "box shift", "box growth", "estimated drop %"]]
    for name, result in report.heads.items():
        if (found := result.agreement) and found.estimated_drop is not None:
            errors = [f"{found.score_error:.4f}", f"{found.box_shift:.4f}", f"{found.box_growth:+.4f}"]
            rows.append([name, *errors, percentage(found.estimated_drop, 1)])
    return rows


def coco_table(report: SetReport) -> Table:
    scored = {name: result.coco for name, result in report.heads.items() if result.coco}
    headings = [figure.replace("_", " ") for figure in next(iter(scored.values()), ())]
    return [["head", *headings], *([name, *map(percentage, coco.values())] for name, coco in scored.items())]


def class_table(report: SetReport) -> Table:
    """The classes that have labels, with the largest loss first."""
    scored = {name: result.class_AP for name, result in report.heads.items() if result.class_AP}
    rows = []
    for name, *figures in zip(report.class_names, *scored.values(), strict=True):
        if known := [each for each in figures if each is not None]:
            shift = min(known[1:], default=known[0]) - known[0]
            rows.append((shift, [name, *map(percentage, known), f"{100 * shift:+.2f}"]))
    return [["class", *scored, "change"], *(row for _, row in sorted(rows, key=lambda each: each[0]))]


def has_gates(report: SetReport) -> bool:
    return bool(report.settings.decisions)


def set_tables(report: SetReport) -> list[Table]:
    tables = accuracy_table(report), output_table(report), agreement_table(report), detection_table(report)
    return [table for table in tables if len(table) > 1]


def domain_table(report: Report) -> Table:
    names = list(report.heads)
    rows = [["set", "images", *(f"{name} mAP %" for name in names), "P %", "R %", "TP", "mismatches", "verdict"]]
    for each in report.sets:
        maps = [percentage(each.heads.get(name, HeadResult()).mAP) for name in names]
        at_point = accuracy_table(each)[-1][4:7]
        rows.append([each.name, str(each.images), *maps, *at_point, str(sum(each.mismatches.values())), each.verdict])
    return rows
