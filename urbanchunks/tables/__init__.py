"""From tables and matrices to a store: column selection, profiling and preprocessing."""
