"""HTTP APIs that OpenAPI documents describe, as tools. Nothing here needs the MCP SDK."""
