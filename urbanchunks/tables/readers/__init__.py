"""A reader for each table format. Each returns a `Table`."""
