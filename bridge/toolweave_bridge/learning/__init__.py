"""Learning the shapes of results that no schema declares."""
