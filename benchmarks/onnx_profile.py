"""Where an emitted model.onnx spends its time, by ONNX Runtime's profiler."""

import collections
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import prove
from hcompile.compiler.passes.patterns import Matcher
from hcompile.runtime.artifact import read_artifact

STAGES = ("input", "other passes over all channels", "squares", "matrices", "passes over the outputs")
RUNS = 20
WITH_BODIES = ("Scan", "If")  # whose nodes are listed too


def stages(graph):
    """The stage of each value."""
    ranges, channels, matcher = prove(graph), len(graph.input.scale), Matcher(graph)

    def is_square(value):
        op = graph.ops[value]
        return isinstance(op, ir.Product) and len(set(op.inputs)) == 1 and ranges[value].channels == channels

    for value, op in enumerate(graph.ops):
        if not op.inputs:
            yield STAGES[0]
        elif is_square(value) or is_square(op.inputs[0]):
            yield STAGES[2]
        elif isinstance(op, ir.Dense) or matcher.product_by_digits(value):
            yield STAGES[3]
        else:
            yield STAGES[1 if ranges[value].channels == channels else 4]


def profile(folder, features):
    """The nodes that a run executes, and each stage's percentage of their time, on one thread."""
    with tempfile.TemporaryDirectory() as scratch:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_profiling = 1, True
        options.profile_file_prefix = f"{scratch}/profile"
        session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        for _ in range(RUNS):
            session.run(None, {"features": features})
        events = json.loads(Path(session.end_profiling()).read_text())
    durations = collections.defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in WITH_BODIES:
            durations[event["name"]].append(event["dur"])
    # The profiler's own time is in every node's, and is nearly all of the quickest one's.
    overhead = min(np.median(each) for each in durations.values())
    stage_of, totals = list(stages(read_artifact(folder).graph)), dict.fromkeys(STAGES, 0)
    for name, each in durations.items():
        value = re.match(r"v(\d+)_", name)
        totals[stage_of[int(value[1])] if value else STAGES[4]] += (np.median(each) - overhead) * len(each)
    count = sum(map(len, durations.values())) // RUNS
    return [count, *(f"{100 * total / sum(totals.values()):.0f}" for total in totals.values())]
