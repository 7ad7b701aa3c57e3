"""The Python API: one module a command."""
