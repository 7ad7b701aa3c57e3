"""What arena.json holds, and its table."""

from msgspec import Struct

from hcompile.train.recipe import Recipe
from hcompile.verify.tables import Table, percentage

FORMAT_VERSION = 2


class Entry(Struct, kw_only=True):
    """One head on one set. Precision and recall are the integer head's, at IoU 0.5 and score 0.3.

    A head that the compiler refused has no integer figures, so its precision, recall and rank are the float head's.
    """

    head: str
    set: str
    folder: str  # of its checkpoint and its compiled form, within the output
    images: int  # that were scored
    parameters: int
    bytes: int | None = None  # of the integer weights, packed
    precision: float
    recall: float
    float_mAP: float
    integer_mAP: float | None = None
    synaptic_operations: float | None = None  # an image, if Lava can run it
    refusal: str | None = None  # the compiler's


class Ranking(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    recipe: Recipe
    entries: list[Entry]

    def ranked(self) -> list[str]:
        """The heads by their mean integer mAP over the sets, best first."""
        totals: dict[str, float] = {}
        for entry in self.entries:
            found = entry.float_mAP if entry.integer_mAP is None else entry.integer_mAP
            totals[entry.head] = totals.get(entry.head, 0) + found
        return sorted(totals, key=lambda head: -totals[head])

    def table(self) -> Table:
        figures = ["parameters", "bytes", "P %", "R %", "float mAP %", "integer mAP %", "synaptic ops, millions"]
        rows = [["head", "rank", "set", *figures, "not compiled, because"]] + [
            [
                head,
                str(rank),
                entry.set,
                f"{entry.parameters:,}",
                "-" if entry.bytes is None else f"{entry.bytes:,}",
                *(percentage(share, 1) for share in (entry.precision, entry.recall)),
                *map(percentage, (entry.float_mAP, entry.integer_mAP)),
                "-" if entry.synaptic_operations is None else f"{entry.synaptic_operations / 1e6:,.1f}",
                entry.refusal or "",
            ]
            for rank, head in enumerate(self.ranked(), start=1)
            for entry in self.entries
            if entry.head == head
        ]
        return rows if any(entry.refusal for entry in self.entries) else [row[:-1] for row in rows]
