"""Finding the right tool among hundreds."""
