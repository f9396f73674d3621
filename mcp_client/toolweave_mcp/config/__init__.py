"""Which servers there are, from our files and from those of other clients."""
