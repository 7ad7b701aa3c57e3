"""Walks over a list of ops that the float graph and the threshold graph share."""

from collections.abc import Iterable, Mapping, Sequence

from hcompile.compiler import ir


def users(ops: Sequence[ir.Op], outputs: Iterable[ir.Value]) -> list[list[ir.Op | None]]:
    """The ops that read each value. None stands for the host."""
    readers: list[list[ir.Op | None]] = [[] for _ in ops]
    for op in ops:
        for source in set(op.inputs):
            readers[source].append(op)
    for value in outputs:
        readers[value].append(None)
    return readers


def last_uses(ops: Sequence[ir.Op], outputs: Iterable[ir.Value]) -> list[list[ir.Value]]:
    """For each op, the values that nothing needs after it."""
    readers = users(ops, outputs)
    return [[source for source in op.inputs if readers[source][-1] is op] for op in ops]


def live_ops(ops: Sequence[ir.Op], outputs: Iterable[ir.Value]) -> tuple[tuple[ir.Op, ...], dict[ir.Value, ir.Value]]:
    """The inputs and the ops that the outputs depend on, renumbered, and where each kept value went."""
    live = {*outputs, *(value for value, op in enumerate(ops) if not (op.inputs or isinstance(op, ir.Constant)))}
    for value in reversed(range(len(ops))):
        if value in live:
            live.update(ops[value].inputs)
    position = {value: new for new, value in enumerate(sorted(live))}
    kept = tuple(ops[value].renumbered(position) for value in position)
    return kept, position


def live_graph(
    ops: Sequence[ir.Op], labels: Sequence[str], outputs: Mapping[str, Sequence[ir.Part]]
) -> tuple[ir.Graph, list[ir.Value]]:
    """The threshold graph of the ops that the outputs depend on, and which value each of its own was before."""
    kept, position = live_ops(ops, [part.value for output in outputs.values() for part in output])
    renumbered = {
        name: tuple(part._replace(value=position[part.value]) for part in output) for name, output in outputs.items()
    }
    return ir.Graph(kept, tuple(labels[value] for value in position), renumbered), list(position)
