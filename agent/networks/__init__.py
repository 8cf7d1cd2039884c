"""Every agent's networks: their layouts, their inputs and their torch modules."""
