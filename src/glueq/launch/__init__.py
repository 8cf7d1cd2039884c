"""Running: from the user's request to connected roles, their processes, and resuming."""
