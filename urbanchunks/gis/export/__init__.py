"""Writers of GeoTIFFs, polygons, zonal statistics and labelled point clouds."""
