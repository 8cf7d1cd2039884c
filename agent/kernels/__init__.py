"""The CPU kernels (`source/`), and the programs of them that stand in for torch's layers."""
