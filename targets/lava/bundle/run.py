"""Runs this head on Lava's simulator: python run.py features.npy outputs.npz"""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any


def load(module: str) -> Any:
    """From this folder, whatever it is called, and without putting it on the path."""
    if "compiled_head" not in sys.modules:
        spec = importlib.util.spec_from_file_location("compiled_head", Path(__file__).with_name("__init__.py"))
        assert spec is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"compiled_head.{module}")


def main() -> None:
    import numpy as np

    if sys.argv[1:2] == ["--serve"]:
        load("worker").serve(int(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help="a .npy file of the model's input, such as [N, C, H, W]")
    parser.add_argument("outputs", type=Path, help="a new .npz file for the outputs, by name")
    parser.add_argument("--stock-models", action="store_true", help="use Lava's own process models; slower")
    arguments = parser.parse_args()
    streams, simulator = load("streams").Streams(), load("simulator")
    try:
        if arguments.outputs.exists():
            raise FileExistsError(f"{arguments.outputs} exists already")
        if not arguments.outputs.parent.is_dir():
            raise FileNotFoundError(f"there is no folder {arguments.outputs.parent}")
        features = np.lib.format.open_memmap(arguments.features, "r")
        streams.check(features)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    try:
        with simulator.Simulator(stock_models=arguments.stock_models) as head:
            batches = [head(np.array(features[start : start + 16])) for start in range(0, len(features), 16)]
    except (ImportError, simulator.LavaError) as error:
        sys.exit(str(error))
    outputs: Any = dict(zip(streams.output_names, map(np.concatenate, zip(*batches, strict=True)), strict=True))
    file = arguments.outputs.open("xb")
    try:
        with file:
            np.savez(file, **outputs)
    except BaseException:
        arguments.outputs.unlink()
        raise


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    main()
