"""A small agent loop around the engine. Everything that it knows is in the session."""

from toolweave._extras import require_extra

require_extra("agent", ImportError)
