"""Imports run one way along the pipeline."""

import ast
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ["compiler", "quantize", "targets", "runtime", "data", "verify", "heads", "train"]
ORDER = [*FOLDERS[:5], "emission", "job", "pipeline", "compiled_backbone", *FOLDERS[5:]]
ORDER += ["api", "demo", "cli", "__main__"]
FORWARD_PASS = "hcompile.heads.cofiber."  # training and the front end share it, so it imports nothing of ours


def rank(part):
    """The package's other modules, such as errors and settings, come before all of these."""
    return ORDER.index(part) if part in ORDER else -1


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_from_later_in_the_pipeline():
    backwards, seen = [], 0
    for folder in ("hcompile", *FOLDERS):
        for path in (ROOT / folder).rglob("*.py"):
            own = path.relative_to(ROOT / "hcompile").parts[0].removesuffix(".py") if folder == "hcompile" else folder
            names = [name for name in imported(path) if not name.startswith(FORWARD_PASS)]
            parts = [name.split(".")[1] for name in names if name.startswith("hcompile.")]
            parts = [part for part in parts if (own, part) != ("settings", "targets")]  # for the targets' own options
            seen += len(parts)
            backwards += [f"{path} imports {part}" for part in parts if rank(part) > rank(own) and own != "__init__"]
    assert seen > 300 and not backwards
    assert not [name for name in imported(ROOT / "heads/cofiber.py") if name.startswith("hcompile")]
