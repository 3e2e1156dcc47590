"""The GIS application: from rasters and point clouds to features, land cover and exports."""
