"""The agent that acts at random, as a baseline."""
