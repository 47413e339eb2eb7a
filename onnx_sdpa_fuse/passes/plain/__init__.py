"""The last passes, which leave a result in the plain form that onnxruntime's quantisers read."""
