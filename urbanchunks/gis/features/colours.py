"""The colours of land-cover classes, shared by all maps."""

GROUND = "#ece7d5"
LOW_OBJECT = "#cfd98f"
BUILDING = "#c8553d"
TREE = "#1f6b47"
MIXED = "#a08c5b"  # between roofs and crowns
OPEN_WOODLAND = "#6fa862"
SPARSELY_BUILT = "#eab68a"
LARGE_BUILDINGS = "#6a4c93"
