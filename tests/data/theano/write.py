"""Writes this folder's pickles with the real Theano and Lasagne, and what Theano computes for them.

The learner is our own, with the attribute names of deep_q_rl's. Run it in this folder, under
Python 2.7 with Theano 0.8.2, Lasagne 0.1, NumPy 1.11.0 and SciPy 0.17.1:

    THEANO_FLAGS=floatX=float32,cxx=,traceback.limit=0 python2.7 write.py
"""

import gzip
import sys

import cPickle
import lasagne
import numpy as np
import theano
from lasagne import layers

RANDOM = np.random.RandomState(0)
PERIOD = 1009  # the arrays repeat, so that they compress; a prime fits no layer's shape

sys.setrecursionlimit(10000)
sys.modules["q_network"] = sys.modules[__name__]


def first_weights(shape):
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return np.resize(RANDOM.normal(0, (2.0 / fan_in) ** 0.5, PERIOD), shape).astype("f4")


FIRST = {"W": first_weights, "b": lasagne.init.Normal(0.1)}


def linear():
    screens = layers.InputLayer((None, 4, 84, 84))
    return layers.DenseLayer(screens, 4, W=first_weights, b=None, nonlinearity=None)


def nips_cpu():
    layer = layers.Conv2DLayer(layers.InputLayer((None, 4, 84, 84)), 16, 8, stride=4, **FIRST)
    layer = layers.DenseLayer(layers.Conv2DLayer(layer, 32, 4, stride=2, **FIRST), 256, **FIRST)
    return layers.DenseLayer(layer, 4, nonlinearity=None, **FIRST)


def just_ram():
    layer = layers.DenseLayer(layers.InputLayer((None, 128)), 128, **FIRST)
    return layers.DenseLayer(layers.DenseLayer(layer, 128, **FIRST), 18, nonlinearity=None, **FIRST)


class DeepQLearner:
    """It holds a target network with other weights, and compiled functions, as a real one does."""

    __module__ = "q_network"

    def __init__(self, build, shape, divisor):
        self.discount, self.lr, self.rho, self.rms_epsilon = 0.99, 0.00025, 0.95, 0.01
        self.batch_size, self.freeze_interval, self.rng = 2, 3, np.random.RandomState(1)
        self.l_out, self.next_l_out = build(), build()
        states = theano.tensor.TensorType("float32", [False] * len(shape))("states")
        ours, targets = (
            layers.get_output(each, states / divisor) for each in (self.l_out, self.next_l_out)
        )
        loss = ((ours - targets) ** 2).sum()
        updates = lasagne.updates.rmsprop(loss, layers.get_all_params(self.l_out), self.lr)
        self._train = theano.function([states], loss, updates=updates)
        self._q_vals = theano.function([states], ours)


for build, shape, divisor in (
    (linear, (2, 4, 84, 84), 255.0),
    (nips_cpu, (2, 4, 84, 84), 255.0),
    (just_ram, (2, 128), 256.0),
):
    learner = DeepQLearner(build, shape, divisor)
    with gzip.GzipFile(build.__name__ + ".pkl.gz", "wb", mtime=0) as file:
        cPickle.dump(learner, file, 2)
    inputs = np.resize(RANDOM.randint(256, size=PERIOD), shape).astype("u1")
    np.savez_compressed(build.__name__, inputs=inputs, q_values=learner._q_vals(inputs))
