"""Runs in FINN's own environment: `finn_driver.py FOLDER...`, each with build.py and inputs.npz beside it.

It runs build.py, then has FINN execute the layers that came of it, and writes ../found.npz and ../layers.json.
"""

import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError(f"the build must not use the network: {arguments}")


def mock_vivado():
    """FINN's builder imports the class of Vivado's simulator, and records Vivado's folder. No estimate uses either."""
    import finn.xsi

    finn.xsi.SimEngine = type("NoSimulator", (), {})
    os.environ["XILINX_VIVADO"] = "absent"


def execute(inputs):
    """The last step's layers, as the kinds that they specialise: the HLS and RTL forms run only through Vivado."""
    from finn.core.onnx_exec import execute_onnx
    from qonnx.core.modelwrapper import ModelWrapper

    parent = ModelWrapper("../finn/intermediate_models/dataflow_parent.onnx")
    model = ModelWrapper("../finn/intermediate_models/step_generate_estimate_reports.onnx")
    layers = {"host": [x.op_type for x in parent.graph.node], "hardware": [x.op_type for x in model.graph.node]}
    Path("../layers.json").write_text(json.dumps(layers))
    for node in model.graph.node:
        node.op_type = node.op_type.removesuffix("_hls").removesuffix("_rtl")
        node.domain = "finn.custom_op.fpgadataflow"
    (partition,) = parent.graph.node
    outer = dict(zip((x.name for x in parent.graph.input), inputs, strict=True))
    given = {inner.name: outer[name] for inner, name in zip(model.graph.input, partition.input, strict=True)}
    values = execute_onnx(model, given, return_full_exec_context=True)
    for name in (name for node in model.graph.node for name in (*node.input, *node.output)):
        datatype = model.get_tensor_datatype(name)  # the hardware's width, to which the execution does not wrap
        assert datatype.is_integer(), (name, datatype)
        assert datatype.min() <= values[name].min() and values[name].max() <= datatype.max(), (name, datatype)
    results = {name: values[inner.name] for inner, name in zip(model.graph.output, partition.output, strict=True)}
    return [results[x.name] for x in parent.graph.output]


if __name__ == "__main__":
    sys.addaudithook(refuse_network)
    mock_vivado()
    for folder in sys.argv[1:]:
        os.chdir(folder)
        try:
            runpy.run_path("../build.py")
        except SystemExit as end:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # the build takes them over
            assert not end.code, Path("../finn/build_dataflow.log").read_text()[-3000:]
        images = zip(*np.load("../inputs.npz").values(), strict=True)
        rows = [execute([words[None].astype(np.float32) for words in image]) for image in images]
        np.savez("../found.npz", *map(np.concatenate, zip(*rows, strict=True)))
