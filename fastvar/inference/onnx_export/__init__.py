"""Exports a trained model as one ONNX file with only standard operators."""
