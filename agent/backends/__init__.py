"""What runs the networks where torch alone is too slow."""
