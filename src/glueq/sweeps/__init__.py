"""Many runs at once: arms × games × seeds, scheduled by Ray."""
