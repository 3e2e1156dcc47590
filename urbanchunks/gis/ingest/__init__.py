"""From tiles and point clouds to a store: mosaic, gridding, overlaps and ground."""
