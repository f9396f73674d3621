"""The MCP server in front of an engine."""
