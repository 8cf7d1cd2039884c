"""Classic RL-Glue 3 over TCP: its wire format, its task specs, and both ends of a connection."""
