"""The ONNX front end. It turns a file's nodes into torch's ops, and so shares every rule of the torch front end."""
