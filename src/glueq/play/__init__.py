"""Playing a stored network, or the keyboard: evaluation, watching and recording."""
