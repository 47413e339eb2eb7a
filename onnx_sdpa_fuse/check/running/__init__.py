"""Sessions of onnxruntime, on the device that was asked for."""
