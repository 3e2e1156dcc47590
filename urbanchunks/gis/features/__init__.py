"""Feature families, which compute each cell's features from named layers."""
