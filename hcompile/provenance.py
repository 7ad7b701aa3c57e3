"""Where a head came from. It goes from the checkpoint into the manifest and the report."""

import msgspec


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    given: list[str] = []  # the settings that the user stated
    recorded: list[str] = []  # those that the checkpoint did; all others are assumed
    notes: list[str] = []  # choices made in reading the checkpoint, in words
