"""deep_q_rl's network files, read without Theano, Lasagne or Python 2."""
