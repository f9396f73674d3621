"""What a tool is, and how its arguments are checked."""
