"""Initial centres: k-means++, local search and the optimal solution in one dimension."""
