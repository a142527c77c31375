"""Models of the errors: the interface, then a file for each."""
