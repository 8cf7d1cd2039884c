"""C++ kernels for CPUs (`src/`), and the torch operations that call them."""
