"""Input discovery and output writers that `gis` and `tables` share."""
