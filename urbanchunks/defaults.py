"""The defaults that the commands, their help and the estimators share."""

STORE = "urban.zarr"
K = 5
MAX_ITER = 300
BATCH_SIZE = 1024
SEED = 0
TREE_HEIGHT_M = 2.25
