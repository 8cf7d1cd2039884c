"""The numbers on which the kernels and their callers must agree."""

import numpy as np

BLOCK_ROWS, PANEL_VECTORS = 64, 8  # of the block of a large matrix that is worked on at once
PANEL_PADDING = 16  # floats after each of its rows, which would otherwise compete for the cache

# What `combine` can compute from a and b. For a gradient, b is the activation's output.
COPY, ADD, RELU, TANH, RELU_GRADIENT, TANH_GRADIENT = range(6)

BLOCK_SIDE = 4  # of the squares of pixels in which a screen is compared with its background

# In a layer that reads differences: the value that a squashed difference approaches, the
# difference that gives half of it, and the factor on the newest frame.
DIFFERENCE_LIMIT, HALFWAY_DIFFERENCE, NEWEST_FRAME_GAIN = 3.0, 0.5, 0.5

SLOT_BITS = 44  # an instruction's word has an offset in these bits, and a slot's number above them
SCRATCH_SLOT = 1  # slot 0 is for plain numbers
INSTRUCTION_WORDS = 17  # a kernel's address, then its arguments

# Winograd's F(3, 2) and F(4, 3) (Lavin and Gray 2016), by their taps. A tile of outputs is
# O[(W w Wᵀ) ⊙ (I x Iᵀ)]Oᵀ, which takes 16 multiplications for 36, or 36 for 144.
WINOGRAD_INPUTS = {
    2: np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]]),
    3: np.array(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ]
    ),
}
WINOGRAD_WEIGHTS = {
    2: np.array([[2, 0], [1, 1], [1, -1], [0, 2]]) / 2,
    3: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
WINOGRAD_OUTPUTS = {
    2: np.array([[1, 1, 1, 0], [0, 1, -1, 0], [0, 1, 1, 1]]),
    3: np.array(
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
    ),
}
