"""The experiment role: the loop of training, evaluation and saving, and what it records."""
