"""`Samples`, the adapters that produce them, and the reduction over their chunks."""
