"""A module for each clustering method."""
