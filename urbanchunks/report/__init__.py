"""The offline HTML report: pages, charts and the map viewer."""
