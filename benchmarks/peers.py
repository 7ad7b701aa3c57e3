"""What a user would run instead of hcompile: the head as a plain torch module, and two runtimes' float and int8 forms.

Nothing here uses hcompile. `start(peer, checkpoint, calibration, folder)` returns a callable from float32 features
[N, C, H, W] to class logits, box logs and centerness logits.
"""

import importlib.util
import warnings

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import nn

ORT_PEERS = ("ORT float", "ORT static", "ORT dynamic")
OPENVINO_PEERS = ("OpenVINO float", "OpenVINO int8")
PEERS = ("torch", *ORT_PEERS, *OPENVINO_PEERS)
RUNTIMES = ("onnxruntime", "openvino", "nncf")
OUTPUTS = ["class_logits", "box_logs", "centerness_logits"]


class Head(nn.Module):
    """Any of the sample heads, whose hidden layers use GELU."""

    def __init__(self, state):
        super().__init__()

        def linear(weight, bias=None):
            layer = nn.Linear(*state[weight].shape[::-1], bias=bias is not None)
            layer.load_state_dict({"weight": state[weight]} | ({"bias": state[bias]} if bias else {}))
            return layer

        self.scales = state.get("scale_params", torch.ones(1)).tolist()
        self.norms = nn.ModuleList(nn.Identity() for _ in self.scales)
        for band in range(len(self.scales)):
            if f"scale_norms.{band}.weight" in state:
                parameters = {name: state[f"scale_norms.{band}.{name}"] for name in ("weight", "bias")}
                self.norms[band] = nn.LayerNorm(len(parameters["bias"]))
                self.norms[band].load_state_dict(parameters)
        self.project = linear("project.weight") if "project.weight" in state else nn.Identity()
        self.classes, self.centerness = linear("cls_weight", "cls_bias"), linear("ctr_weight", "ctr_bias")
        if "reg_weight" in state:
            self.boxes = linear("reg_weight", "reg_bias")
        else:
            hidden, last = (linear(f"{name}.weight", f"{name}.bias") for name in ("reg_hidden", "reg_out"))
            self.boxes = nn.Sequential(hidden, nn.GELU(), last)
        self.eval().requires_grad_(False)

    def forward(self, features):
        outputs = []
        for band, (norm, scale) in enumerate(zip(self.norms, self.scales, strict=True)):
            x = features
            if band < len(self.scales) - 1:
                features = F.avg_pool2d(x, 2)
                size = [int(side) for side in x.shape[2:]]
                x = x - F.interpolate(features, size, mode="bilinear", align_corners=False)
            x = self.project(norm(x.flatten(2).transpose(1, 2)))
            boxes = self.boxes(x) if scale == 1 else self.boxes(x) * scale
            outputs.append((self.classes(x), boxes, self.centerness(x).squeeze(2)))
        return outputs[0] if len(outputs) == 1 else tuple(torch.cat(parts, 1) for parts in zip(*outputs, strict=True))


class DilatedHead(nn.Module):
    """The head that `hcompile train` makes by default."""

    def __init__(self, state):
        super().__init__()
        self.state = state

    def forward(self, features):
        def layer(name, x, **window):
            return F.conv2d(x, self.state[f"{name}.weight"], self.state.get(f"{name}.bias"), **window)

        x = layer("stem", features).relu()
        for k, reach in enumerate((1, 2, 4)):
            window = {"padding": reach, "dilation": reach, "groups": len(self.state["stem.bias"])}
            x = x + layer(f"tower.{k}.pointwise", layer(f"tower.{k}.depthwise", x, **window)).relu()
        classes = layer("classify", features[:, -self.state["classify.weight"].shape[1] :])
        *others, quality = (y.flatten(2).transpose(1, 2) for y in (classes, layer("boxes", x), layer("quality", x)))
        return *others, quality.squeeze(2)


def read_head(checkpoint):
    state = torch.load(checkpoint, weights_only=True)
    if "state_dict" in state:
        return DilatedHead(state["state_dict"]).eval()
    return Head({name: tensor.float() for name, tensor in state.items()})


def start(peer, checkpoint, calibration, folder, threads=1, batch=1):
    """`calibration` is [N, C, H, W] and sets the grid. `folder` is a cache for this checkpoint and calibration alone.

    OpenVINO is compiled for a fixed `batch`, as its guide advises, and takes a larger one in pieces of that size.
    """
    if peer == "torch":
        return _start_torch(read_head(checkpoint), threads)
    model = build(peer, checkpoint, calibration, folder)
    return start_model(peer, model, threads, (batch, *calibration.shape[1:]))


def start_model(peer, model, threads, shape):
    """`model` is what `build` gave."""
    return _start_onnx_runtime(model, threads) if peer in ORT_PEERS else _start_openvino(model, threads, shape)


def build(peer, checkpoint, calibration, folder):
    """The peer's model file, which is made only if `folder` lacks it. `checkpoint` may be an ONNX file."""
    peer = "ORT float" if peer == "OpenVINO float" else peer
    path = folder / f"{peer.lower().replace(' ', '_')}.{'onnx' if peer in ORT_PEERS else 'xml'}"
    if not path.exists():
        draft = folder / "draft" / path.name
        draft.parent.mkdir(parents=True, exist_ok=True)
        images = (np.asarray(image, np.float32)[None] for image in calibration)
        if peer == "ORT float":
            _float_model(checkpoint, next(images), draft)
        else:
            quantize = {"ORT static": _quantize_static, "ORT dynamic": _quantize_dynamic, "OpenVINO int8": _nncf}[peer]
            quantize(build("ORT float", checkpoint, calibration, folder), images, draft)
        for made in sorted(draft.parent.glob(f"{path.stem}.*")):  # OpenVINO's weights arrive before its .xml
            made.replace(folder / made.name)
    return path


def has_attention(path):
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    return "MatMul" in kinds and "Softmax" in kinds


def refuse_telemetry():
    if importlib.util.find_spec("openvino_telemetry"):
        raise SystemExit("OpenVINO and NNCF would send telemetry. First run: pip uninstall openvino-telemetry")


def export(module, example, path, outputs, dynamic_axes=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer's, about the grid, which is fixed on purpose
        torch.onnx.export(
            module,
            (torch.from_numpy(example),),
            path,
            input_names=["features"],
            output_names=outputs,
            dynamic_axes=dynamic_axes,
            opset_version=20,
            dynamo=False,
        )


def _float_model(checkpoint, example, path):
    """With the shape inference and graph optimisation that ONNX Runtime advises before quantizing."""
    from onnxruntime.quantization.shape_inference import quant_pre_process

    if checkpoint.suffix == ".onnx":
        model = onnx.load(checkpoint)
        is_old = model.opset_import[0].version < 13  # which has no scales by channel
        onnx.save(onnx.version_converter.convert_version(model, 13) if is_old else model, path)
    else:
        export(read_head(checkpoint), example, path, OUTPUTS, {name: {0: "N"} for name in ("features", *OUTPUTS)})
    quant_pre_process(path, path)


def _quantize_static(source, images, path):
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    name = onnx.load(source).graph.input[0].name

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(({name: image} for image in images), None)

    quantize_static(source, path, Reader(), per_channel=True, activation_type=QuantType.QUInt8)


def _quantize_dynamic(source, images, path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path, per_channel=True)


def _nncf(source, images, path):
    refuse_telemetry()
    import nncf
    import openvino

    images = list(images)
    kind = nncf.ModelType.TRANSFORMER if has_attention(source) else None
    model = openvino.Core().read_model(source)
    model = nncf.quantize(model, nncf.Dataset(images), subset_size=len(images), model_type=kind)
    openvino.save_model(model, path, compress_to_fp16=False)


def _start_torch(head, threads):
    def run(features):
        torch.set_num_threads(threads)
        with torch.inference_mode():
            return tuple(each.numpy() for each in head(torch.from_numpy(features)))

    return run


def _start_onnx_runtime(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin within a run, but not into the time of whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda features: tuple(session.run(None, {name: features}))


def _start_openvino(path, threads, shape):
    """At its default precision, which for float work is bfloat16 on a processor that has it."""
    refuse_telemetry()
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(shape))
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def run(features):
        pieces = [
            request.infer(features[first : first + shape[0]], share_inputs=True).to_tuple()
            for first in range(0, len(features), shape[0])
        ]
        return pieces[0] if len(pieces) == 1 else tuple(map(np.concatenate, zip(*pieces, strict=True)))

    return run
