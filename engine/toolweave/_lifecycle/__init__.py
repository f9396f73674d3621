"""A run in its session: starting it, going on with it, replaying it and ending it for good."""
