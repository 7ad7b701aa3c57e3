"""How near the C target comes to this machine's limits, and its size on a Cortex-M. Writes docs/results/c.md."""

import ctypes
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import common
import numpy as np

import hcompile
from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import prove
from hcompile.targets.base import RunOptions
from hcompile.targets.c import backend as c
from hcompile.targets.c import standalone
from hcompile.targets.c.isa import ISAS

CALIBRATED = ("base/prototype", "base/cofiber_linear", "base/box32", "base/dim20", "small/prototype", "small/box32")
CASES = (*((head, True) for head in CALIBRATED), ("base/box32", False))
STREAM_BYTES = 2**27  # of features, taken in turn, so that each image comes from main memory
ROUNDS, SUMS, TURNS = 100, 12, 20_000


def limit_loops(folder, isa, work):
    """The path's byte product on registers alone, and its plain reading of one image from end to end."""
    sums = [f"s{k}" for k in range(SUMS)]
    # Each product is made to look new, or the compiler would take its multiplication out of the loop.
    products = "".join(f"HOLD(x); {each} = {isa('dot8', each, 'x', 'w')};" for each in sums)
    (work / "limits.c").write_text(f"""
        #include "head.c"
        {isa.name.upper()}_CODE int multiply(const int32_t *seeds) {{
            {isa.vector} x = {isa("splat32", "seeds[0]")}, w = {isa("splat32", "seeds[1]")},
                {", ".join(f"{each} = {isa('splat32', f'seeds[{k}]')}" for k, each in enumerate(sums))};
            for (int turn = 0; turn < {TURNS}; turn++) {{ {products} }}
            return {" ^ ".join(isa("total", each) for each in sums)};
        }}
        int scan(const float *features) {{ return peak_{isa.name}(features, HEAD_INPUT0_SIZE); }}
    """)
    built = work / f"{folder.name}.so"
    subprocess.run(
        [
            *standalone.compiler(),
            *standalone.FLAGS,
            f"-DHEAD_ONLY_PATH={ISAS.index(isa)}",
            "-I",
            folder,
            work / "limits.c",
            "-o",
            built,
        ],
        check=True,
    )
    loops, seeds = ctypes.CDLL(str(built)), (ctypes.c_int32 * SUMS)(*range(1, SUMS + 1))
    return {"multiply": lambda _: loops.multiply(seeds), "scan": lambda x: loops.scan(ctypes.c_void_p(x.ctypes.data))}


def products_in_loop(isa):
    return TURNS * SUMS * isa.lanes * 4


def median_times(runners, features):
    times, turn = {name: [] for name in runners}, 0
    for number in range(ROUNDS):
        for name, run in runners.items():
            if name != "portable" or number % 20 == 0:
                turn = (turn + 1) % len(features)
                start = time.thread_time()
                run(features[turn : turn + 1])
                times[name].append(time.thread_time() - start)
    return {name: np.median(each) for name, each in times.items()}


def measure(folder, graph, features, work):
    start = os.times()
    standalone.Sources(folder).load_fastest()
    building = sum(os.times()[2:4]) - sum(start[2:4])
    runners = {}
    for path, isa in enumerate(ISAS):
        runner = c.start(folder, graph, RunOptions(threads=1), all_paths=True)
        if runner.library.library.head_use_path(runner.library.state, path) == 0:
            runners[isa.name], best = runner, isa
    times = median_times(runners | {"load": hcompile.load(folder)} | limit_loops(folder, best, work), features)
    pairs = zip(graph.ops, prove(graph), strict=True)
    products = sum(op.weight.size * proven.locations for op, proven in pairs if isinstance(op, ir.Dense))
    peak_rate, own = products_in_loop(best) / times["multiply"], times[best.name]
    return {
        **{name: f"{times[name] * 1e3:.2f}" for name in (*runners, "load")},
        "int8 limit, GMAC/s": f"{peak_rate / 1e9:.0f}",
        "share of int8 limit": f"{products / peak_rate / own:.0%}",
        "memory limit, GB/s": f"{features[0].nbytes / times['scan'] / 1e9:.0f}",
        "share of memory limit": f"{times['scan'] / own:.0%}",
        "build, s": f"{building:.1f}",
    }


def cortex_m(folder, work):
    (work / "main.c").write_text("""
        #include "head.h"
        static unsigned char workspace[HEAD_WORKSPACE];
        void _start(const head_input *input, int32_t *classes, int32_t *boxes, int32_t *centerness) {
            head_runner runner;
            head_init(&runner, workspace, sizeof workspace);
            head_run_integers(&runner, input, 0, classes, boxes, centerness);
        }
        char input[sizeof(head_input) * HEAD_CELLS * HEAD_CHANNELS], outputs[4 * HEAD_LOCATIONS * (HEAD_CLASSES + 5)];
    """)

    def output(program, *arguments):
        return subprocess.check_output([f"arm-none-eabi-{program}", *arguments], cwd=work, text=True)

    flags = ("-mcpu=cortex-m4", "-mthumb", "-Os", "-DHEAD_INTEGER_ONLY", "-fdata-sections", "-I", folder)
    output("gcc", *flags, "-c", "main.c", folder / "head.c")
    output("gcc", *flags, "-nostartfiles", "-Wl,--gc-sections", "main.o", "head.o", "-o", "head.elf")
    text, data, zeroed = map(int, output("size", "head.elf").splitlines()[1].split()[:3])
    own = {name: int(size, 16) for size, name in re.findall(r"(\w+) B (\w+)", output("nm", "-S", "main.o"))}
    return [f"{size / 1024:,.0f}" for size in (text + data, data + zeroed, own["input"], own["outputs"])]


def main():
    arguments = common.make_parser(__doc__).parse_args()
    speeds, sizes = [], [["head", "flash", "RAM", "the caller's input", "the caller's outputs"]]
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        os.environ["XDG_CACHE_HOME"] = str(work / "cache")  # so that each build is a first one

        def compiled(head, calibrated):
            folder = work / f"{head.replace('/', '_')}_{calibrated}"
            artifact = common.compile_head(arguments, head, "c", folder, calibrated)
            if "dim20" in head:
                sizes.append([f"`{head}`", *cortex_m(folder, work)])
            return folder, artifact.program.graph

        for head, calibrated in CASES:
            images = common.features(arguments, head, "calib")
            features = images[np.arange(STREAM_BYTES // (4 * images[0].size)) % len(images)].astype(np.float32)
            speeds.append(
                {"head": common.label(head, calibrated)} | measure(*compiled(head, calibrated), features, work)
            )
        compiled("small/dim20", True)

    def version(*program):
        return subprocess.check_output([*program, "--version"], text=True).splitlines()[0]

    note = f"{common.hardware()}; {version(*standalone.compiler())}."
    common.publish(arguments, "results/c.md", "limits", [list(speeds[0]), *(row.values() for row in speeds)], note)
    common.publish(arguments, "results/c.md", "cortex-m", sizes, f"KiB; {version('arm-none-eabi-gcc')}.")


if __name__ == "__main__":
    main()
