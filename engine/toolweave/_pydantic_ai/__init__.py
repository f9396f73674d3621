"""pydantic-ai's tools as ours."""
