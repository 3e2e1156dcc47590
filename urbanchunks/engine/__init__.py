"""The clustering engine. It knows samples and stores, and nothing of input formats or maps."""
