"""Stands in for the copy of the compiler's host module that an emitted folder gets."""

from hcompile.compiler.host import InputFormat, dequantize

__all__ = ["InputFormat", "dequantize"]
