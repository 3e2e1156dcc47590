"""The method registry. To add a method, add a module to this package and an entry to `METHODS`."""

from urbanchunks.engine.clustering.methods import cosine, fcm, gmm, kmeans, minibatch
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.validation import validate_choice

METHODS: dict[str, ClusteringMethod] = {
    method.name: method
    for method in (
        kmeans.KMeansMethod(),
        fcm.FcmMethod(),
        minibatch.MiniBatchFcmMethod(),
        gmm.GmmMethod(),
        cosine.CosineKMeansMethod(),
    )
}


def get_method(name: str) -> ClusteringMethod:
    """Return the method called `name`, or raise `UserError` if it is unknown."""
    validate_choice("The method", name, tuple(METHODS))
    return METHODS[name]
