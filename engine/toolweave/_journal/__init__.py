"""Each run's journal: what it records, and what can be rebuilt from it."""
