"""What arena.json holds, and its table."""

from msgspec import Struct

from hcompile.train.recipe import Recipe
from hcompile.verify.tables import Table, percentage

FORMAT_VERSION = 1


class Entry(Struct, kw_only=True):
    """One head on one set. Precision and recall are the integer head's, at IoU 0.5 and score 0.3."""

    head: str
    set: str
    folder: str  # of its checkpoint and its compiled form, within the output
    images: int  # that were scored
    parameters: int
    bytes: int  # of the integer weights, packed
    precision: float
    recall: float
    float_mAP: float
    integer_mAP: float
    synaptic_operations: float  # an image


class Ranking(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    recipe: Recipe
    entries: list[Entry]

    def ranked(self) -> list[str]:
        """The heads by their mean integer mAP over the sets, best first."""
        totals: dict[str, float] = {}
        for entry in self.entries:
            totals[entry.head] = totals.get(entry.head, 0) + entry.integer_mAP
        return sorted(totals, key=lambda head: -totals[head])

    def table(self) -> Table:
        figures = ["parameters", "bytes", "P %", "R %", "float mAP %", "integer mAP %", "synaptic ops, millions"]
        return [["head", "rank", "set", *figures]] + [
            [
                head,
                str(rank),
                entry.set,
                f"{entry.parameters:,}",
                f"{entry.bytes:,}",
                *(percentage(share, 1) for share in (entry.precision, entry.recall)),
                *map(percentage, (entry.float_mAP, entry.integer_mAP)),
                f"{entry.synaptic_operations / 1e6:,.1f}",
            ]
            for rank, head in enumerate(self.ranked(), start=1)
            for entry in self.entries
            if entry.head == head
        ]
