"""A recorded forward pass as plain data, and the loop that replays it."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch.utils._pytree import tree_leaves

from hcompile.errors import InputError

MAX_CALLS = 20_000
MAX_ELEMENTS = 384 * 512 * 512
NO_RULE = "it is unsupported: hcompile has no rule for it"
DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last}  # they decide which views can follow
MISFITS = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, AssertionError)  # of an op's arguments
SIZE_ARITHMETIC = ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "eq", "ne", "ge", "gt", "le", "lt")


class Unsupported(InputError):
    """Says why; `naming_op` adds which op and where."""


@contextmanager
def naming_op(op: str, place: str) -> Iterator[None]:
    """Whatever goes wrong in an op's rule is reported with the op and its place in the model."""
    try:
        yield
    except (Unsupported, RuntimeError, *MISFITS) as error:
        text = " ".join(str(error).partition("Exception raised from")[0].split())  # torch's C++ stack follows that
        cause = text if isinstance(error, Unsupported | RuntimeError) else f"{type(error).__name__}: {text}"
        raise InputError(f"cannot compile {op} at {place}: {cause}") from error


def limit_elements(*counts: int) -> None:
    if max(counts, default=0) > MAX_ELEMENTS:
        raise Unsupported(f"a tensor may have {MAX_ELEMENTS:,} elements")


class Call(msgspec.Struct):
    """An argument is a plain value, a list of them, or a dict of one key: ref, dtype, memory_format or float."""

    op: str
    arguments: dict[str, Any]
    results: list[str | None]
    label: str
    line: str = ""

    @property
    def name(self) -> str:
        """`add`, of aten.add.Tensor."""
        return [*self.op.split("."), ""][1]

    @property
    def reads(self) -> list[str]:
        """The names that its arguments refer to, among their other strings."""
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, str)]


class Placeholder(msgspec.Struct):
    """An input."""

    name: str
    shape: list[int | None]  # None where it was exported as dynamic
    dtype: Literal["float32", "float16", "float64", "uint8"] = "float32"


class Listing(msgspec.Struct):
    inputs: Annotated[list[Placeholder], msgspec.Meta(min_length=1)]
    calls: list[Call]
    outputs: list[tuple[list[str], str]]  # the keys and positions that lead to a tensor, and its name

    @property
    def shape(self) -> tuple[int | None, ...]:
        """Of the first input."""
        return tuple(self.inputs[0].shape)


@dataclass(frozen=True)
class Exported:
    listing: Listing
    tensors: dict[str, torch.Tensor]


@dataclass(frozen=True)
class Operator:
    """An ATen operator. Its arguments go in the order of its schema, with defaults filled in."""

    name: str
    overload: Any
    in_place: bool

    @classmethod
    def find(cls, target: str) -> "Operator":
        namespace, name, variant = [*target.split("."), "", ""][:3]
        in_place = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if in_place else name
        overload = getattr(getattr(torch.ops.aten, name, None), variant, None) if namespace == "aten" else None
        if not isinstance(overload, torch._ops.OpOverload) or overload._schema.is_mutable:
            raise Unsupported(NO_RULE)
        return cls(name, overload, in_place)

    def ordered(self, given: dict[str, Any]) -> list[Any]:
        arguments = self.overload._schema.arguments
        for each in arguments:
            value = given.get(each.name)
            if str(each.type) == "List[int]" and any(isinstance(x, float | bool) for x in tree_leaves(value)):
                raise Unsupported(f"its {each.name} is {value}, and must be whole numbers")
        return [given.get(each.name, each.default_value) for each in arguments]

    def __call__(self, *values: Any) -> Any:
        given = zip(self.overload._schema.arguments, values, strict=True)
        pairs = [(each, "cpu" if str(each.type) == "Device" else value) for each, value in given]
        named = {each.name: value for each, value in pairs if each.kwarg_only and value != each.default_value}
        return self.overload(*(value for each, value in pairs if not each.kwarg_only), **named)


def replay(
    exported: Exported,
    inputs: Callable[[], Sequence[Any]],
    perform: Callable[[Call, Operator, list[Any]], Any],
    dtype: torch.dtype,
) -> list[tuple[list[str], Any]]:
    """The outputs. Floats are `dtype` throughout, and each is freed once it has been read for the last time."""
    listing = exported.listing
    if len(listing.calls) > MAX_CALLS:
        raise InputError(f"it has {len(listing.calls):,} ops, and the limit is {MAX_CALLS:,}")

    def cast(x: Any, copy: bool = False) -> Any:
        return x.to(dtype if x.is_floating_point() else x.dtype, copy=copy) if isinstance(x, torch.Tensor) else x

    def value_of(name: str) -> Any:
        if name not in values and name not in exported.tensors:
            raise Unsupported(f"it reads {name}, a by-product of another op such as the position of a maximum")
        return values[name] if name in values else values.setdefault(name, cast(exported.tensors[name], copy=True))

    values = dict(zip((each.name for each in listing.inputs), inputs(), strict=True))
    last_read = {name: call for call in listing.calls for name in call.reads} | {x: None for _, x in listing.outputs}

    def resolve(argument: Any) -> Any:
        match argument:
            case list():
                return [resolve(each) for each in argument]
            case {"ref": name}:
                return value_of(name)
            case {"dtype": code}:
                return dtype if DTYPES[code].is_floating_point else DTYPES[code]
            case {"memory_format": code}:
                return MEMORY_FORMATS.get(code)
            case {"float": text}:
                return float(text)
            case dict():
                raise Unsupported("one of its arguments is neither a tensor nor a number")
        return argument

    def run(call: Call) -> dict[str, Any]:
        with naming_op(call.op, f"{call.label} ({call.line})" if call.line else call.label):
            given = {name: resolve(each) for name, each in call.arguments.items()}
            if (name := call.op.removeprefix("_operator.")) in SIZE_ARITHMETIC:
                result = _size_arithmetic(name, list(given.values()))
            else:
                op = Operator.find(call.op)
                result = perform(call, op, op.ordered(given))
            several = result if isinstance(result, list | tuple) else [result]
            return {name: cast(each) for name, each in zip(call.results, several, strict=False) if name}

    for call in listing.calls:
        values.update(run(call))
        for name in call.reads:
            if last_read[name] is call:
                values.pop(name, None)
    if missing := [name for _, name in listing.outputs if name not in values and name not in exported.tensors]:
        raise InputError(f"cannot compile the output {missing[0]}, which is only a by-product of its op")
    if empty := [name for _, name in listing.outputs if 0 in getattr(value_of(name), "shape", ())]:
        raise InputError(f"cannot compile the output {empty[0]}, which is empty")
    return [(path, value_of(name)) for path, name in listing.outputs]


def _size_arithmetic(name: str, operands: list[Any]) -> Any:
    if not all(isinstance(each, int | float) and abs(each) < 2**63 for each in operands):
        raise Unsupported("it is not arithmetic on sizes")
    return getattr(operator, name)(*operands)
