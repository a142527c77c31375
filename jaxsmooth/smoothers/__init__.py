"""A file for each family of smoothers: what the user chooses."""
