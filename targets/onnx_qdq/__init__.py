"""--target onnx-qdq: model.onnx in QuantizeLinear and DequantizeLinear form, for any runtime. It is not bit-exact."""
