"""Markdown that people write for a model: context files, skills and prompt templates."""
