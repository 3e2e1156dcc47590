"""The PCA sketch of wide samples, and the distance bounds that it gives."""
