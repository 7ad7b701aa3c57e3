"""Chooses which values are stored. Each other one is computed by the loop that reads it, and lives in registers."""

from collections import Counter

from hcompile.compiler import ir
from hcompile.targets.c.attention import Attend, PackKeys
from hcompile.targets.c.ops import BLOCK, Butterflies, Deliver, GroupedDense, Patches
from hcompile.targets.c.partition import WINDOWS, Partition

TOTAL_COST = 4  # of adding up a vector's lanes, in products
# Counted in vector operations: what is worth computing again for each reader, and the longest loop body.
CHEAP, CHEAP_IN_SLICES, LONGEST = 3, 8, 40

OWN_KERNELS = (ir.Dense, ir.MatMul, Patches, PackKeys, Attend)  # these read and write stored values
FUSED = (ir.Dense, Butterflies)  # these are computed once: in the one loop that reads them, or else stored

Part = tuple[ir.Value, int]  # what one loop stores: a value, or that input of a Concat


class Fusion(Partition):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.stored = {value for value in self.stage_of if self._must_store(value)}
        self._fuse(self._store_costly())

    def inlined(self, *values: ir.Value) -> set[ir.Value]:
        """Those of the values that are not stored, and all that lies between them and stored ones."""
        found, left = set(), list(values)
        while left:
            if (value := left.pop()) not in self.stored and value not in found:
                found.add(value)
                left += self.sources(value)
        return found

    def leaves(self, value: ir.Value) -> set[ir.Value]:
        """The stored values that computing `value` reads."""
        return {x for each in (value, *self.inlined(*self.sources(value))) for x in self.sources(each)} & self.stored

    def computed(self, part: Part) -> set[ir.Value]:
        """The ops of one loop."""
        value, op = part[0], self.ops[part[0]]
        return self.inlined(op.inputs[part[1]]) if isinstance(op, ir.Concat) else {value, *self.inlined(*op.inputs)}

    def is_shuffle(self, value: ir.Value) -> bool:
        op = self.ops[value]
        return isinstance(op, ir.Select) and not op.is_slice and self.ranges[op.inputs[0]].channels > 1

    def outputs_in_blocks(self, value: ir.Value, bits: int) -> int:
        """Of a Dense. A few outputs left over would waste most of a block's lanes."""
        op = self.ops[value]
        assert isinstance(op, ir.Dense)
        outputs, words = len(op.bias), -(-op.weight.shape[1] * bits // 32)
        left = outputs % BLOCK
        cost = left * (-(-words // BLOCK) + TOTAL_COST) + self.is_deep * outputs // 4  # the sums are then stored
        return outputs - left if outputs == 1 or cost < words else outputs

    def _must_store(self, value: ir.Value) -> bool:
        op, readers = self.ops[value], self.readers[value]
        if value in self.handed_on or isinstance(op, ir.Concat | ir.ReduceMax | Deliver):
            return True
        if isinstance(op, ir.Dense):
            if self.squared(value) is not None or self.outputs_in_blocks(value, 8) < len(op.bias):
                return True
        elif isinstance(op, OWN_KERNELS):
            return True
        if self.is_shuffle(value) and not (len(readers) == 1 and isinstance(self.ops[readers[0]], ir.Concat)):
            return True
        return any(
            isinstance(reader := self.ops[each], OWN_KERNELS)
            or self.is_shuffle(each)
            or (isinstance(reader, ir.ReduceMax) and reader.groups > 1)
            or self.ranges[value].channels == 1 < self.ranges[each].channels
            for each in readers
        )

    def _store_costly(self) -> dict[ir.Value, int]:
        """Gives the cost of each that is stored only so as not to be computed twice."""
        cost, optional = dict[ir.Value, int](), set[ir.Value]()
        for value in sorted(self.stage_of):
            op, readers = self.ops[value], [self.ops[reader] for reader in self.readers[value]]
            own = 9 if isinstance(op, WINDOWS) else 5 if isinstance(op, ir.Resample | ir.Threshold) else 1
            cost[value] = own + sum(cost[x] for x in set(self.sources(value)) - self.stored)
            # What follows a product or a transform is worth storing in its place, being narrower.
            cost[value] += CHEAP * any(isinstance(self.ops[x], FUSED) and x in optional for x in op.inputs)
            cheap = CHEAP_IN_SLICES if all(isinstance(reader, ir.Select) for reader in readers) else CHEAP
            is_costly = isinstance(op, FUSED) or (len(readers) > 1 and cost[value] > cheap)
            if is_costly and value not in self.stored:
                optional.add(value)
            if value in optional or cost[value] > LONGEST:
                self.stored.add(value)
        return {value: cost[value] for value in optional}

    def _fuse(self, optional: dict[ir.Value, int]) -> None:
        """What only one loop reads is computed there after all. So is one product, whose sums stay in the cache."""
        loops, length, products = dict[ir.Value, set[Part | None]](), Counter[Part](), list[tuple[ir.Value, Part]]()
        for value in sorted(self.stage_of, reverse=True):
            loops[value] = {part for reader in self.readers[value] for part in self._loops(value, reader, loops)}
            if value in optional and len(loops[value]) == 1 and (part := next(iter(loops[value]))):
                if isinstance(self.ops[value], ir.Dense):
                    products.append((value, part))
                elif length[part] + optional[value] <= LONGEST:
                    length[part] += optional[value]
                    self.stored.remove(value)
        for value, part in products:
            # Each of these has a say in how many channels a turn takes.
            is_grouped = isinstance(op := self.ops[value], GroupedDense) and op.groups > 1
            rivals = (ir.Dense, ir.Conv, *[Butterflies] * is_grouped)
            if not any(isinstance(self.ops[x], rivals) for x in self.computed(part)):
                self.stored.remove(value)

    def _loops(self, value: ir.Value, reader: ir.Value, known: dict[ir.Value, set[Part | None]]) -> set[Part | None]:
        """The loops that read a value through `reader`. None stands for one whose channels are not the value's."""
        op = self.ops[reader]
        if isinstance(op, ir.Concat):
            return {(reader, k) for k, source in enumerate(op.inputs) if source == value}
        if isinstance(op, ir.ReduceMax) or self.ranges[reader].channels != self.ranges[value].channels:
            return {None}
        return {(reader, 0)} if reader in self.stored else known[reader]
