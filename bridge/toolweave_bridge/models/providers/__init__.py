"""The providers that come with Toolweave."""
