"""`glueq.Learner`: any built-in agent, in a loop that the user steps."""
