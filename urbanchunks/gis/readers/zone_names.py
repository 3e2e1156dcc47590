"""A distinct name for each zone, which the report and the zone tables share."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from urbanchunks.gis.readers.feature_batches import MIN_BATCH_BYTES, FeatureSpool
from urbanchunks.gis.readers.vectors import FeatureBatch

_NAME_PATTERN = "name|nm$|^nom$|^naam$|title|label"  # prefers WD24NM to a code field


@dataclass(frozen=True)
class ZoneNaming:
    """The fields that name a layer's zones. An index of None stands for the feature number."""

    name_index: int | None
    identifier_index: int | None  # its value follows a name that several zones share
    repeated_name_hashes: frozenset[int]

    @classmethod
    def from_spool(cls, spool: FeatureSpool, field_schema: pa.Schema) -> Self:
        """Select the fields. They are the first columns of the tables in `spool`."""
        name_index = _find_name_field(spool, field_schema)
        repeated = frozenset() if name_index is None else _find_repeated_hashes(spool, name_index)
        identifier_indices = (
            index
            for index, field in enumerate(field_schema)
            if repeated and (field.type == "str" or pa.types.is_integer(field.type))
            if _is_identifier(spool, index)
        )
        return cls(name_index, next(identifier_indices, None), repeated)

    def get_names(self, batch: FeatureBatch) -> list[str]:
        """Return each zone's name, such as "Belsize", or "Highgate (E05000137)" for one of two."""
        names, identifiers = (
            _to_texts(pa.array(batch.row_numbers) if index is None else batch.fields[index])
            for index in (self.name_index, self.identifier_index)
        )
        return [
            (f"{name} ({identifier})" if hash(name) in self.repeated_name_hashes else name)
            if name
            else identifier
            for name, identifier in zip(names, identifiers, strict=True)
        ]


def _find_name_field(spool: FeatureSpool, field_schema: pa.Schema) -> int | None:
    """Return the index of the field most likely to be a name, or None if there is no field."""
    ranks = [
        (f.name.lower() != "name", not re.search(_NAME_PATTERN, f.name.lower()), f.type != "str")
        for f in field_schema
    ]
    indices = [index for index, rank in enumerate(ranks) if rank == min(ranks)]
    if len(indices) > 1 and re.search(_NAME_PATTERN, field_schema[indices[0]].name.lower()):
        # A ward's name has more distinct values than its borough's.
        return max(indices, key=lambda index: len(np.unique(_hash_field(spool, index))))
    return indices[0] if indices else None


def _to_texts(values: pa.Array | pa.ChunkedArray) -> list[str]:
    return ["" if value is None else str(value) for value in values.to_pylist()]


def _hash_field(spool: FeatureSpool, field_index: int) -> np.ndarray:
    """Return the sorted hashes of a field's values, which take less memory than the values."""
    tables = spool.iter_batches(MIN_BATCH_BYTES)
    texts = (text for table in tables for text in _to_texts(table[field_index]))
    return np.sort(np.fromiter(map(hash, texts), np.int64, spool.feature_count))


def _find_repeated_hashes(spool: FeatureSpool, field_index: int) -> frozenset[int]:
    hashes = _hash_field(spool, field_index)
    return frozenset(np.unique(hashes[1:][hashes[1:] == hashes[:-1]]).tolist())


def _is_identifier(spool: FeatureSpool, field_index: int) -> bool:
    """Return whether every zone has its own value in a field. Most fields fail in one batch."""
    columns = (table[field_index] for table in spool.iter_batches(MIN_BATCH_BYTES))
    is_unique_in_batches = all(
        len(column.drop_null().unique()) == len(column) for column in columns
    )
    return is_unique_in_batches and not _find_repeated_hashes(spool, field_index)
