"""Environments: the base class, and the loader that connects one to a glue."""
