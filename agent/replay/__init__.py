"""The replay buffer, stored a frame at a time and sampled as windows."""
