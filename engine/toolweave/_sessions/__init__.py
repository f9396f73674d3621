"""A session: its tree of entries, its stored values, and the messages that a model sees."""
