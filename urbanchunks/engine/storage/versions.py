"""The file format version of each kind of output. All older versions remain readable."""

from urbanchunks.engine.storage.documents import JsonObject, decode_document
from urbanchunks.engine.storage.schemas import HeaderSchema
from urbanchunks.errors import UserError

FORMAT_VERSIONS = {"store": 3, "model": 3, "result": 3, "comparison": 1, "assessment": 1}


def build_format_header(kind: str) -> JsonObject:
    """Return the `format` and `format_version` entries for a JSON document of `kind`."""
    return {"format": f"urbanchunks {kind}", "format_version": FORMAT_VERSIONS[kind]}


def check_format_version(kind: str, location: str, document: JsonObject) -> int:
    """Return the format version of `document`. Raise `UserError` if it is newer than supported."""
    version = decode_document(document, HeaderSchema, location).version
    if version > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{location} has format version {version}, but this urbanchunks reads only versions "
            f"up to {FORMAT_VERSIONS[kind]}. Upgrade urbanchunks."
        )
    return version
