"""Judging arguments as a script writes them, before it runs and with some of their values unknown."""
