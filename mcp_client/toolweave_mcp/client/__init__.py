"""One connection to one server, through the official SDK."""
