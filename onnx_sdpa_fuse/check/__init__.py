"""Verify and benchmark. Only this package uses onnxruntime, and imports it when first needed."""
