"""Reading, building and changing onnx-ir graphs, with no knowledge of any one rewrite."""
