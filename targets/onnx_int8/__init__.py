"""--target onnx-int8: model.onnx, run by ONNX Runtime."""
