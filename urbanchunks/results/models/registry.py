"""The registry of model classes, and loading of `model.json`."""

import msgspec
import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.documents import DamagedDocumentError, JsonObject, read_document
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.label_map import LegendEntry
from urbanchunks.engine.storage.npy_matrix import NpyMatrix
from urbanchunks.engine.storage.schemas import check_length
from urbanchunks.engine.storage.versions import check_format_version
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.results.model_schemas import ModelSchema, StepsSchema
from urbanchunks.results.models.base import Model
from urbanchunks.results.models.clusters import ClusterModel


def load_model(user_location: filesystem.Location) -> Model:
    """Read a `model.json`, or the one in a result directory."""
    location = filesystem.resolve_location(user_location)
    path = location if location.lower().endswith(".json") else f"{location}/model.json"
    if (document := read_document(path)) is None:
        raise UserError(f"Cannot read a model from {path}: the file does not exist.")
    check_format_version("model", path, {"format_version": 1} | document)
    try:
        return _append_steps(_decode_original_model(document), document)
    except ValueError as error:  # including msgspec.ValidationError
        raise DamagedDocumentError.from_reason(path, f"not a whole model: {error}") from None


def _decode_original_model(document: JsonObject) -> Model:
    schema = msgspec.convert(document, ModelSchema)
    features = Features.from_json(document)
    legend = tuple(map(LegendEntry.from_schema, schema.legend))
    if schema.method != "cover":
        return ClusterModel.from_json(document, schema.method, features, legend)
    from urbanchunks.results.models.landcover import LandCoverModel  # slow to import

    return LandCoverModel.from_json(document, features, legend)


def _append_steps(model: Model, document: JsonObject) -> Model:
    label_count = model.k if isinstance(model, ClusterModel) else len(model.legend)
    for index, step in enumerate(msgspec.convert(document, StepsSchema).steps):
        from urbanchunks.results.models.relabelled import RelabelledModel
        from urbanchunks.results.relabel import Relabelling

        check_length(f"steps[{index}].classes", len(step.classes), label_count)
        model = RelabelledModel.from_base_model(model, Relabelling.from_schema(step))
        label_count = len(step.legend)
    return model


def load_initial_centres(
    init: filesystem.Location | np.ndarray | None,
) -> tuple[np.ndarray | None, Features | None]:
    """Return the initial centres and, if they come from a model, its features."""
    if init is None:
        return None, None
    if isinstance(init, np.ndarray | list):
        return np.array(init, float), None
    if str(init).lower().endswith(".npy"):
        matrix = NpyMatrix.open(filesystem.resolve_location(init))
        return np.array(matrix.read(0, matrix.shape[0]), float), None
    model = load_model(init).original_model
    if not isinstance(model, ClusterModel):
        raise UserError(
            t"{Option('init')} needs centres, and the model in {init} has none to start from."
        )
    return model.centres, model.features
