"""The task-spec parser, where the codec had it."""
