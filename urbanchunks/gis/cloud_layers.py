"""The layers that a point cloud can add without another input file."""

# The band names of each layer.
CLOUD_LAYERS = {"intensity": ("intensity",), "rgb": ("red", "green", "blue")}
