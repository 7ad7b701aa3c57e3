"""The rows that the terminal, Markdown and HTML forms of a report share."""

from hcompile.verify.report import HeadResult, Report, SetReport

Table = list[list[str]]  # the first row holds the headings


def percentage(value: float | None, digits: int = 2) -> str:
    return "-" if value is None or value < 0 else f"{100 * value:.{digits}f}"


def change(result: HeadResult) -> str:
    found = result.interval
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
        figures = [percentage(result.mAP), percentage((result.coco or {}).get("AP50")), change(result)]
        rows.append([name, *figures, *at_point, str(report.mismatches.get(name, "-"))])
    return rows


def agreement_table(report: SetReport) -> Table:
    rows = [["against float", "class error", "box error", "detections %", "decisions %", "positives %"]]
    for name, result in report.heads.items():
        if found := result.agreement:
            shares = [
                percentage(found.detections, 1),
                percentage(found.decisions, 4),
                percentage(found.positive_decisions, 1),
            ]
            rows.append([name, f"{found.class_logit_error:.4f}", f"{found.box_log_error:.4f}", *shares])
    return rows


def set_tables(report: SetReport) -> list[Table]:
    return [table for table in (accuracy_table(report), agreement_table(report)) if len(table) > 1]


def domain_table(report: Report) -> Table:
    names = list(report.heads)
    rows = [["set", "images", *(f"{name} mAP %" for name in names), "P %", "R %", "TP", "mismatches", "verdict"]]
    for each in report.sets:
        maps = [percentage(each.heads.get(name, HeadResult()).mAP) for name in names]
        at_point = accuracy_table(each)[-1][4:7]
        rows.append([each.name, str(each.images), *maps, *at_point, str(sum(each.mismatches.values())), each.verdict])
    return rows
