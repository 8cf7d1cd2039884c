"""Sending a run's config, metrics and video to TensorBoard, Weights & Biases and MLflow."""
