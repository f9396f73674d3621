"""A small agent loop around the engine. Everything that it knows is in the session."""
