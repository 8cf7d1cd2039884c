"""Using a stored network: playing it, serving it, and exporting it to ONNX."""
