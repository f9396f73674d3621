"""The ways of Linux and macOS."""
