"""Which calls the outputs need, and which tensors share memory with one that is written to."""

from contextlib import suppress

from msgspec.structs import replace

from hcompile.compiler.frontend.exported.calls import Call, Listing, Operator, Unsupported

PASSING = {"dropout", "feature_dropout", "alpha_dropout", "type_as"}  # return their input, though no schema says so


def live_calls(listing: Listing) -> Listing:
    """Without the calls that no output depends on."""
    owner, kept = _owners(listing), []
    needed = {name for _, name in listing.outputs}
    for call in reversed(listing.calls):
        if needed.intersection(call.results) or (
            _is_in_place(call) and owner.get(call.reads[0], call.reads[0]) in {owner.get(x, x) for x in needed}
        ):
            kept.append(call)
            needed.update(call.reads)
    return replace(listing, calls=kept[::-1])


def written_through_views(listing: Listing) -> set[str]:
    """The tensors whose memory an in-place op may change after a view of it was made."""
    owner, viewed, written = _owners(listing), set[str](), set[str]()
    for call in listing.calls:
        if _is_in_place(call):
            written |= viewed & {owner.get(call.reads[0], call.reads[0])}
        elif call.reads and _is_view(call):
            viewed.add(owner.get(call.reads[0], call.reads[0]))
    return written | {name for name, first in owner.items() if first in written}


def _owners(listing: Listing) -> dict[str, str]:
    """For each tensor that may share the memory of an earlier one, the earliest."""
    owner: dict[str, str] = {}
    for call in listing.calls:
        if call.reads and (_is_in_place(call) or _is_view(call)):
            owner |= dict.fromkeys(filter(None, call.results), owner.get(call.reads[0], call.reads[0]))
    return owner


def _is_in_place(call: Call) -> bool:
    return bool(call.reads) and call.name.endswith("_") and not call.name.endswith("__")


def _is_view(call: Call) -> bool:
    with suppress(Unsupported):
        op = Operator.find(call.op)
        return op.name in PASSING or any(each.alias_info for each in op.overload._schema.returns)
    return False
