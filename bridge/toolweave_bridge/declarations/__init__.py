"""TypeScript declarations of tools, for a model to read."""
