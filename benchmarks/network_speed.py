"""Times whole networks on hcompile's targets and on the peers, in turns. Writes docs/results/network-speed.md.

Every runner is made from one float ONNX file, and goes from a float32 image [1, 3, H, W] to that file's outputs.
"""

import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import c_limits
import common
import numpy as np
import onnx
import peers
import speed
import torch
from PIL import Image
from tqdm import tqdm

import hcompile
from hcompile.targets.c import standalone
from hcompile.targets.c.isa import ISAS

PAGE = "results/network-speed.md"
OURS = {"C": "c", "onnx-int8": "onnx-int8", "onnx-qdq": "onnx-qdq"}
PEERS = ("ORT float", "ORT int8", "OpenVINO", "OpenVINO int8")
LIMIT = "limit"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CHECKED_IMAGES = 2


class Case(NamedTuple):
    source: str  # a file under --data, or a library and its name for the model
    side: int
    calibration_images: int = 16


CASES = {
    "fastestdet": Case("models/FastestDet.onnx", 352),
    "mobilenetv3": Case("timm:mobilenetv3_small_100.lamb_in1k", 224),
    "mobilenetv2": Case("timm:mobilenetv2_100.ra_in1k", 224),
    "mobilenetv2_random": Case("torchvision:mobilenet_v2", 224),
    "efficientnet_b0": Case("timm:efficientnet_b0.ra_in1k", 224),
    "shufflenet": Case("torchvision:shufflenet_v2_x1_0", 224),
    "resnet18": Case("timm:resnet18.a1_in1k", 224),
    "dinov2_small": Case("transformers:facebook/dinov2-small", 448, 8),
    "dinov2_small_224": Case("transformers:facebook/dinov2-small", 224),
    "vit_tiny": Case("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224),
}


class Tokens(torch.nn.Module):
    """A model of transformers' that gives one tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixels).last_hidden_state


def module_of(source, calibration):
    library, _, name = source.partition(":")
    if library == "transformers":
        from transformers import AutoModel

        return Tokens(AutoModel.from_pretrained(name, attn_implementation="eager")).eval()
    if library == "timm":
        import timm

        return timm.create_model(name, pretrained=True).eval()
    import torchvision

    # Random weights, with norms that have their statistics.
    torch.manual_seed(0)
    model = torchvision.models.get_model(name)
    torch.optim.swa_utils.update_bn([torch.from_numpy(calibration)], model)
    return model.eval()


def images(arguments, case, split, count):
    paths = sorted((arguments.data / "data/coco" / split).iterdir())[:count]
    resized = [Image.open(path).convert("RGB").resize((case.side,) * 2, Image.Resampling.BILINEAR) for path in paths]
    pixels = np.stack(resized).astype(np.float32) / 255
    prepared = pixels[..., ::-1] if "FastestDet" in case.source else (pixels - MEAN) / DEVIATION
    return np.ascontiguousarray(prepared.transpose(0, 3, 1, 2))


def multiply_adds(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    shapes = {each.name: [side.dim_value for side in each.type.tensor_type.shape.dim] for each in values}
    shapes |= {each.name: list(each.dims) for each in graph.initializer}
    return sum(
        math.prod(shapes[node.output[0]])
        * (math.prod(shapes[node.input[1]][1:]) if node.op_type == "Conv" else shapes[node.input[0]][-1])
        for node in graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul")
    )


class Contest:
    """Builds whatever the cache lacks for one case."""

    def __init__(self, arguments, name):
        case, folder = CASES[name], arguments.cache / name
        calibration = images(arguments, case, "calib", case.calibration_images)
        self.images = images(arguments, case, "val", CHECKED_IMAGES)
        model = folder / "model.onnx" if ":" in case.source else arguments.data / case.source
        if not model.exists():
            folder.mkdir(parents=True, exist_ok=True)
            peers.export(module_of(case.source, calibration), calibration[:1], folder / "draft.onnx", ["output"])
            (folder / "draft.onnx").replace(model)
        # For a transformer, ONNX Runtime advises scales that are found at run time.
        int8 = "ORT dynamic" if peers.has_attention(model) else "ORT static"
        kinds = dict(zip(PEERS, ("ORT float", int8, "OpenVINO float", "OpenVINO int8"), strict=True))
        self.peers = {peer: (kind, peers.build(kind, model, calibration, folder)) for peer, kind in kinds.items()}
        self.multiply_adds = multiply_adds(self.peers["ORT float"][1])
        home, source = folder / speed.compiler_digest(), model
        self.ours = {column: home / target for column, target in OURS.items() if target in arguments.targets}
        for target in reversed(self.ours.values()):  # onnx-qdq cannot be made from another target's folder
            if not target.exists():
                home.mkdir(parents=True, exist_ok=True)
                hcompile.compile_head(source, target.name, target, calib=calibration if source == model else None)
            source = target

    def runners(self, threads):
        shape = self.images[:1].shape
        ours = {column: hcompile.load(folder, threads=threads) for column, folder in self.ours.items()}
        return ours | {peer: peers.start_model(*made, threads, shape) for peer, made in self.peers.items()}

    def errors(self, runners):
        """Root mean squares against ONNX Runtime's float outputs, as shares of those outputs' own."""
        found = {name: np.stack([run(image[None])[0] for image in self.images]) for name, run in runners.items()}
        wanted = found.pop("ORT float")
        return {name: np.sqrt(np.mean((each - wanted) ** 2) / np.mean(wanted**2)) for name, each in found.items()}

    def limit_loop(self, work):
        """A runner that does byte products on registers alone, and their share of the network's."""
        isa = ISAS[standalone.Sources(self.ours["C"]).load("PROBE").head_fastest_path()]
        return c_limits.limit_loops(self.ours["C"], isa, work)["multiply"], c_limits.products_in_loop(isa)


def measure(arguments, name):
    """The errors, and for each number of threads the times. The limit is the time of the multiply-adds alone."""
    contest, times, errors = Contest(arguments, name), {}, {}
    with tempfile.TemporaryDirectory() as work:
        loop, products = contest.limit_loop(Path(work))
    for threads in arguments.threads:
        runners = contest.runners(threads)
        errors = errors or contest.errors(runners)
        burst = 10 if contest.multiply_adds < 1e9 else 1
        times[threads] = speed.race(runners | {LIMIT: loop}, contest.images[:1], arguments.seconds, burst)
        times[threads][LIMIT] *= contest.multiply_adds / products / threads
    return contest.multiply_adds, errors, times


def publish(arguments, results):
    def ratios(times, rivals, ours):
        return " / ".join(f"{min(each[x] for x in rivals) / each[ours]:.2f}" for each in times.values())

    _, errors, times = next(iter(results.values()))
    columns = list(next(iter(times.values())))
    compared = {"C : best peer": (PEERS, "C"), "C : OpenVINO": (["OpenVINO"], "C")}
    compared |= {f"{ours} : ORT float": (["ORT float"], ours) for ours in columns if ours.startswith("onnx")}
    rows = [["network", "pixels", "G multiply-adds", *compared, "C's share of the limit"]]
    for name, (work, _, times) in results.items():
        share = " / ".join(f"{each[LIMIT] / each['C']:.0%}" for each in times.values())
        cells = (ratios(times, *sides) for sides in compared.values())
        rows.append([name, CASES[name].side, f"{work / 1e9:.3g}", *cells, share])
    common.publish(arguments, PAGE, "ratios", rows, common.measured_with(*peers.RUNTIMES))
    for threads in arguments.threads:
        rows = [[name, *(f"{x:.2f}" for x in times[threads].values())] for name, (*_, times) in results.items()]
        common.publish(arguments, PAGE, f"times-{threads}", [["network", *columns], *rows])
    rows = [[name, *(f"{x:.1%}" for x in own.values())] for name, (_, own, _) in results.items()]
    common.publish(arguments, PAGE, "errors", [["network", *errors], *rows])


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the models, which are built once")
    parser.add_argument("--prepare", action="store_true", help="only build the models")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--targets", nargs="+", choices=OURS.values(), default=list(OURS.values()))
    parser.add_argument("--threads", nargs="+", type=int, choices=(1, 2), default=(1, 2))
    parser.add_argument("--seconds", type=float, default=2, help="spent timing each case at each thread count")
    arguments = parser.parse_args()
    arguments.targets = {"c", *arguments.targets}
    peers.refuse_telemetry()
    if arguments.prepare:
        for name in tqdm(arguments.cases, disable=None):
            hcompile.load(Contest(arguments, name).ours["C"]).close()
    else:
        publish(arguments, {name: measure(arguments, name) for name in tqdm(arguments.cases, disable=None)})


if __name__ == "__main__":
    main()
