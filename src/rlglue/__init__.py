"""The classic RL-Glue Python codec's API, for Python 3."""
