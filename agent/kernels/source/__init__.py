"""The kernels, in Python for Numba. Only the compiler's process imports this package.

A kernel takes whole numbers and pointers, and checks nothing. `operations.py` has checked every
place that it reads or writes.
"""
