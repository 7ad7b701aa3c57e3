"""Times hcompile's targets and the peers, in turns, from float features to outputs. Writes docs/results/speed.md."""

import functools
import hashlib
import random
import time
from pathlib import Path
from typing import NamedTuple

import common
import numpy as np
import onnx_profile
import peers
from tqdm import tqdm

import hcompile
from hcompile.runtime.artifact import read_artifact
from hcompile.targets import get_target
from hcompile.targets.base import RunOptions

# A column's name, its target, and whether it is calibrated.
OURS = {"ONNX": ("onnx-int8", True), "ONNX uncal.": ("onnx-int8", False), "C": ("c", True)}
CHECKED = "ONNX by load"
# What each ratio divides: the fastest of these peers' times, by ours.
RATIOS = {
    "ONNX : best ORT": (peers.ORT_PEERS, "ONNX"),
    "ONNX : best peer": (peers.PEERS, "ONNX"),
    "uncal. : ORT float": (("ORT float",), "ONNX uncal."),
    "C : best peer": (peers.PEERS, "C"),
}
DEFAULT_HEAD = "default"
BURST = 3
FEWEST_ROUNDS = 3
LARGEST_ERROR = 0.25  # root mean square, against torch: a runner that computes something else is not timed


class Case(NamedTuple):
    head: str
    side: int | None = None  # None: the grid that the head was trained on
    batch: int = 1


CASES = (
    Case(DEFAULT_HEAD),
    *map(Case, common.HEADS),
    Case("small/box32", 16),
    Case("small/linear", 37),
    Case("small/dim20", 80),
    Case("small/box32", 16, 16),
)
PROFILED = ("base/box32", "base/prototype", "small/box32", "small/dim20")


def on_grid(features, side):
    """Cropped, or mirrored outwards."""
    extra = (0, max(side - features.shape[2], 0))
    return np.pad(features, ((0, 0), (0, 0), extra, extra), "symmetric")[..., :side, :side]


@functools.cache
def compiler_digest():
    root = Path(__file__).resolve().parents[1]
    sources = sorted(path for part in ("compiler", "quantize", "targets") for path in (root / part).rglob("*"))
    sources = [path for path in sources if path.suffix in (".py", ".jinja")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class Contest:
    """Builds whatever the cache lacks for one case."""

    def __init__(self, arguments, case):
        if case.head == DEFAULT_HEAD:
            self.checkpoint, self.settings = arguments.default_head[0], {}
            calibration = shown = np.load(arguments.default_head[1], mmap_mode="r")
        else:
            self.checkpoint, self.settings = common.checkpoint(arguments, case.head), {"activation": "gelu"}
            calibration, shown = (common.features(arguments, case.head, split) for split in ("calib", "val"))
        side = case.side or calibration.shape[2]
        count = min(len(calibration), len(calibration) * calibration.shape[2] ** 2 // side**2)
        self.label = [case.head, side, case.batch]
        self.calibration = on_grid(calibration[:count], side)
        self.features = on_grid(shown[: case.batch], side).astype(np.float32, order="C")
        self.folder = arguments.cache / case.head / str(side)
        self.ours = {name: self.compile(*OURS[name]) for name in OURS if OURS[name][0] in arguments.targets}
        for peer in peers.PEERS[1:]:
            peers.build(peer, self.checkpoint, self.calibration, self.folder)

    def compile(self, target, calibrated):
        form = "calibrated" if calibrated else "uncalibrated"
        folder = self.folder / compiler_digest() / f"{target}_{form}"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            source = next(folder.parent.glob(f"[!.]*_{form}"), self.checkpoint)  # another target's, with its integers
            data = {"calib": self.calibration} if calibrated and source == self.checkpoint else {}
            hcompile.compile_head(source, target, folder, grid=self.calibration.shape[2], **self.settings, **data)
            hcompile.load(folder).close()  # builds what a target builds on first use
        return folder

    def runners(self, threads):
        runners = {
            name: get_target(OURS[name][0]).start(folder, read_artifact(folder).graph, RunOptions(threads))
            for name, folder in self.ours.items()
        }
        if "ONNX" in runners:
            runners[CHECKED] = hcompile.load(self.ours["ONNX"], threads=threads)
        for peer in peers.PEERS:
            start = functools.partial(peers.start, peer, self.checkpoint, self.calibration, self.folder, threads)
            runners[peer] = start(len(self.features))
            if len(self.features) > 1:  # single images may stay in the cache, so each peer gets its faster way
                ways = {"whole": runners[peer], "singly": functools.partial(singly, start(1))}
                times = race(ways, self.features, 0, burst=1, rounds=1)
                runners[peer] = ways[min(times, key=times.get)]
        wanted = runners["torch"](self.features)
        for name, run in runners.items():
            error = max(np.sqrt(np.mean((a - b) ** 2)) for a, b in zip(run(self.features), wanted, strict=True))
            if not error < LARGEST_ERROR:
                raise SystemExit(f"{name} is off by {error:.3g} on {self.label}")
        return runners


def singly(run, features):
    return tuple(map(np.concatenate, zip(*(run(image[None]) for image in features), strict=True)))


def race(runners, features, seconds, burst=BURST, rounds=FEWEST_ROUNDS, clock=time.perf_counter):
    """Median milliseconds an image. Each turn starts with an untimed call, while others' threads spin down."""
    times, order, deadline = {name: [] for name in runners}, random.Random(0), time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for name in order.sample(list(runners), len(runners)):
            runners[name](features)
            for _ in range(burst):
                began = clock()
                runners[name](features)
                times[name].append(clock() - began)
    return {name: 1000 * np.median(each) / len(features) for name, each in times.items()}


def publish(arguments, results):
    """`results` holds, for each case, its label and its times by thread count."""
    first = next(iter(results[0][1].values()))
    ratios = {name: sides for name, sides in RATIOS.items() if sides[1] in first}
    rows = [["head", "grid", "batch", *ratios]]
    for label, by_threads in results:
        cells = (
            " / ".join(f"{min(times[peer] for peer in rivals) / times[ours]:.2f}" for times in by_threads.values())
            for rivals, ours in ratios.values()
        )
        rows.append([*label, *cells])
    common.publish(arguments, "results/speed.md", "ratios", rows, common.measured_with("torch", *peers.RUNTIMES))
    for threads in arguments.threads:
        rows = [[*label, *(f"{each:.2f}" for each in times[threads].values())] for label, times in results]
        common.publish(arguments, "results/speed.md", f"times-{threads}", [["head", "grid", "batch", *first], *rows])


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the models, which are built once")
    parser.add_argument("--prepare", action="store_true", help="only build the models")
    parser.add_argument("--default-head", nargs=2, type=Path, metavar=("MODEL", "NPY"), help="from `hcompile train`")
    parser.add_argument("--heads", nargs="*", choices=common.HEADS, default=common.HEADS, metavar="SIZE/NAME")
    parser.add_argument("--targets", nargs="+", choices=("onnx-int8", "c"), default=("onnx-int8", "c"))
    parser.add_argument("--threads", nargs="+", type=int, choices=(1, 2), default=(1, 2))
    parser.add_argument("--seconds", type=float, default=2, help="spent timing each case at each thread count")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    if arguments.cpu_time and (arguments.write or set(arguments.threads) != {1}):
        parser.error("--cpu-time needs --threads 1, and is not for --write")
    peers.refuse_telemetry()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    results, profiles = [], [["head", "grid", "form", "nodes run", *onnx_profile.STAGES]]
    heads = [*arguments.heads, *[DEFAULT_HEAD] * bool(arguments.default_head)]
    for case in tqdm([case for case in CASES if case.head in heads], disable=None):
        contest, times = Contest(arguments, case), {}
        if arguments.prepare:
            continue
        for form, folder in contest.ours.items():
            if case in map(Case, PROFILED) and OURS[form][0] == "onnx-int8":
                profiles.append([*contest.label[:2], form, *onnx_profile.profile(folder, contest.features)])
        for threads in arguments.threads:
            burst = BURST if case.batch == 1 else 1
            times[threads] = race(contest.runners(threads), contest.features, arguments.seconds, burst, clock=clock)
        results.append((contest.label, times))
    if not arguments.prepare:
        publish(arguments, results)
        common.publish(arguments, "results/speed.md", "profile", profiles)


if __name__ == "__main__":
    main()
