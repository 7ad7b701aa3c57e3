"""Error and mAP of two whole detectors, beside other quantizers. Writes docs/results/network-accuracy.md."""

import tempfile
from pathlib import Path

import common
import msgspec
import numpy as np
import peers
import torch
from PIL import Image

import hcompile
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.data.backbone_models import PixelBackbone
from hcompile.data.labels import read_dataset
from hcompile.heads.loading import load_head
from hcompile.job import prepare
from hcompile.runtime.preprocess import preprocess
from hcompile.verify.matching import match
from hcompile.verify.scoring import coco_figures

PAGE = "results/network-accuracy.md"
FLOAT, BASELINE, OURS = "ORT float", "ORT static", "hcompile"
PEERS = {
    FLOAT: "float",
    BASELINE: "ONNX Runtime's `quantize_static`",
    "OpenVINO int8": "NNCF",
    "OpenVINO float": "OpenVINO's default precision",
}


class FastestDet:
    name, options = "fastestdet", ("--decoder", "fastestdet")
    parts = ("objectness", "boxes", "classes")

    def __init__(self, arguments):
        self.model = arguments.data / "models/FastestDet.onnx"

    def float_file(self, calibration, folder):
        return self.model

    def for_peers(self, images):
        return images

    def split(self, outputs):
        return np.split(outputs[0], [1, 5])


class ResNet:
    """The peers take normalised floats, so that they need not round the steps of the normalisation."""

    name, options = "resnet18", ("--with-backbone",)
    parts = ("class logits", "boxes", "centerness")

    def __init__(self, arguments):
        self.model = arguments.head
        self.job = prepare(self.model, {}, calib=arguments.data / "data/coco/calib")
        self.backbone = PixelBackbone(self.job.images.backbone, self.job.images.grid)

    def float_file(self, calibration, folder):
        if not (path := folder / "model.onnx").exists():
            whole = Whole(self.backbone, load_head(read_checkpoint(self.model), self.job.settings))
            peers.export(whole.eval(), calibration[:1], path, peers.OUTPUTS)
        return path

    def for_peers(self, images):
        pixels = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
        return ((pixels / 255 - self.backbone.mean) / self.backbone.deviation).numpy()

    def split(self, outputs):
        return outputs


class Whole(torch.nn.Module):
    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, normalised):
        return self.head(self.backbone.stacked(self.backbone.backbone(normalised), self.backbone.grid))


def measure(arguments, case, folder):
    """For each runner, its figures on the validation images and each part's error."""
    ours = hcompile.load(folder, threads=1)
    program, dataset = ours.program, read_dataset(common.annotations(arguments, "coco", "val"))
    steps, decoder = msgspec.to_builtins(program.manifest.preprocessing), program.decoder()

    def read(paths):
        return np.stack([preprocess(Image.open(path).convert("RGB"), steps) for path in paths])

    calibration = case.for_peers(read(sorted((arguments.data / "data/coco/calib").iterdir())))
    (cache := arguments.cache / case.name).mkdir(parents=True, exist_ok=True)
    source = case.float_file(calibration, cache)
    runners = {peer: peers.start(peer, source, calibration, cache) for peer in PEERS}
    detections, squares = {name: [] for name in (*PEERS, OURS)}, {name: [] for name in (*PEERS, OURS)}
    for sample in dataset.samples:
        image = read([arguments.data / "data/coco/val" / sample.name])
        given = case.for_peers(image)
        found = {peer: run(given) for peer, run in runners.items()} | {OURS: ours(image)}
        found = {name: [np.array(each[0]) for each in outputs] for name, outputs in found.items()}
        for name, outputs in found.items():
            detections[name].append(decoder.decode(outputs, sample.size))
            pairs = zip(case.split(outputs), case.split(found[FLOAT]), strict=True)
            squares[name].append([np.mean((a - b) ** 2, dtype=float) for a, b in pairs])
    ids = dataset.category_ids(program.class_count)
    return {
        name: (coco_figures(match(dataset.samples, ids, own)), np.sqrt(np.mean(squares[name], axis=0)))
        for name, own in detections.items()
    }


def publish(arguments, case, results, usage):
    rows = [["", "mAP", "AP50", *(f"error of {part}" for part in case.parts)]]
    for name, (figures, errors) in results.items():
        ratios = zip(errors, errors / results[BASELINE][1], strict=True)
        cells = ("" if name == FLOAT else f"{error:.3g} ({ratio:.2f})" for error, ratio in ratios)
        rows.append([PEERS.get(name, name), f"{100 * figures['AP']:.2f}", f"{100 * figures['AP50']:.2f}", *cells])
    cost = f"Compiling for C took {usage.cpu_seconds:.0f} CPU seconds and {usage.peak_mb:,.0f} MB."
    common.publish(arguments, PAGE, case.name, rows, f"{cost} {common.measured_with(*peers.RUNTIMES)}")


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="keeps the peers' models, for one --head")
    parser.add_argument("--head", type=Path, help="a head that was trained on ResNet-18; without it, FastestDet alone")
    arguments = parser.parse_args()
    peers.refuse_telemetry()
    for kind in (FastestDet, ResNet)[: 2 if arguments.head else 1]:
        with tempfile.TemporaryDirectory() as scratch:
            case, folder = kind(arguments), Path(scratch, "compiled")
            calibration = arguments.data / "data/coco/calib"
            cost = common.run_hcompile(case.model, "--target", "c", "--calib", calibration, *case.options, "-o", folder)
            publish(arguments, case, measure(arguments, case, folder), cost)


if __name__ == "__main__":
    main()
