"""MCP servers as ordinary tools. Only `client` loads the SDK, which takes most of a second."""
