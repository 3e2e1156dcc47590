"""Reading the JSON documents of stores, models and results, and validating them with schemas.

The standard library parses the text, because msgspec's parser rejects the lone surrogates that
represent a file name that is not UTF-8.
"""

import json
from collections.abc import Mapping

import msgspec
import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.errors import UserError

type JsonObject = dict[str, object]


class DamagedDocumentError(UserError):
    """A JSON document exists, but cannot be parsed or does not match its schema."""

    @classmethod
    def from_reason(cls, location: str, reason: object) -> DamagedDocumentError:
        """Return the error for the file at `location`."""
        return cls(f"{location} is damaged: {reason}. Restore it from a copy, or create it again.")


def read_document(location: str) -> JsonObject | None:
    """Return the JSON object in a file, or None if the file does not exist."""
    try:
        data = filesystem.get_filesystem(location).cat_file(location)
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        return None
    try:
        document = json.loads(data)
    except ValueError as error:
        raise DamagedDocumentError.from_reason(location, f"invalid JSON ({error})") from None
    if not isinstance(document, dict):
        raise DamagedDocumentError.from_reason(location, "expected a JSON object")
    return document


def decode_document[T](document: Mapping[str, object], schema: type[T], location: str) -> T:
    """Validate the `document` that was read from `location`, and convert it to `schema`."""
    try:
        return msgspec.convert(document, schema)
    except msgspec.ValidationError as error:
        raise DamagedDocumentError.from_reason(location, error) from None


def encode_document(value: msgspec.Struct) -> JsonObject:
    """Return `value` as built-in types, with its stored keys. Tuples remain tuples."""
    document: JsonObject = msgspec.to_builtins(value, enc_hook=np.generic.item)
    return document
