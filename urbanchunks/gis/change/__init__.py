"""Change detection between two land cover maps."""
