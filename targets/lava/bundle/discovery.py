"""Keeps Lava's search for process models away from other people's files."""

import importlib.machinery
import sys
import types
from pathlib import Path


def isolate(process: type, model: type) -> None:
    """To find a Process's models, Lava runs every file beside its module. Give it a module with nothing beside it."""
    module = types.ModuleType(f"{process.__module__.replace('.', '_')}_{id(process)}")
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
    module.__file__ = str(Path(__file__) / "nothing" / "models.py")
    for cls in (process, model):
        cls.__module__ = module.__name__
        setattr(module, cls.__name__, cls)
    sys.modules[module.__name__] = module
