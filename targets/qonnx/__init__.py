"""--target qonnx: model.onnx in MultiThreshold form, run by the qonnx package."""
