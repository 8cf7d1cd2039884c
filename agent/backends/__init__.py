"""What runs an update: eagerly, queued as a CUDA graph, or on several ranks. And CPU kernels."""
