"""What each client's files mean: their units, variables and restrictions, and the files beside them."""
