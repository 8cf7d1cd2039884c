"""Gathers runs and networks for `analysis`, as `glueq plot` and `glueq report` ask."""
