import math

from torch import nn


class Wide(nn.Sequential):
    """It has state beside its parameters, and draws from torch's generator."""

    def __init__(self, shape, actions, units=4):
        super().__init__(
            nn.Flatten(),
            nn.Linear(math.prod(shape), units),
            nn.BatchNorm1d(units),
            nn.Dropout(0.2),
            nn.Linear(units, actions),
        )


class Flat(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Flatten(), nn.Linear(math.prod(shape), 8), nn.ReLU())
