"""Stands in for the copy of the compiler's host module that an emitted folder gets."""

from hcompile.compiler.ir.host import InputFormat, TensorSpec, dequantize

__all__ = ["InputFormat", "TensorSpec", "dequantize"]
