"""Text encodings of CSV files."""

import csv

import pyarrow as pa
import pytest
from factories import write_file

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.storage.store import Store
from urbanchunks.tables.readers import csv as csv_reader


def ingest_bytes(data, **options):
    """Return the feature names, the values of the first key, and the notes."""
    ingested = urbanchunks.ingest(write_file("a.csv", data), **options)
    store = Store.open(ingested.location)
    keys = pa.concat_tables(store.keys.iter_batches())[0].to_pylist()
    return store.features.names, keys, " ".join(ingested.summary["notes"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "key"),
    [("area m²", "café"), ("price £", "Tromsø"), ("año", "São Paulo"), ("µg/m³ °C", "Œuf €")],
)
def test_short_western_european_file_keeps_its_text(encoding, name, key):
    text = f"place,{name}\r\n{key},1\r\nBow,5\r\n"
    names, keys, notes = ingest_bytes(text.encode(encoding))
    assert names == [name]
    assert keys == [key, "Bow"]
    assert ("`encoding`" in notes) == (not encoding.startswith("utf-8"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("buffer_bytes", [1000, 8 << 20])
def test_late_first_accent_is_decoded(monkeypatch, encoding, buffer_bytes):
    monkeypatch.setattr(csv_reader, "_BUFFER_BYTES", buffer_bytes)
    monkeypatch.setattr(csv_reader, "_BLOCK_CHARACTERS", 100_000)
    text = "place,a\n" + f"{'w' * 100},1.5\n" * 12_000 + "Sète £,2\n"
    _, keys, notes = ingest_bytes(text.encode(encoding))
    assert keys[-1] == "Sète £"
    assert ("cp1252" in notes) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("buffer_bytes", [10, 11, 12, 14])
def test_buffer_may_end_inside_a_character(monkeypatch, encoding, buffer_bytes):
    monkeypatch.setattr(csv_reader, "_BUFFER_BYTES", buffer_bytes)
    assert ingest_bytes("key,a\n東京😀,1\nBow,5\n".encode(encoding))[1] == ["東京😀", "Bow"]


def test_encoding_overrides_detection():
    data = "miasto,ludność\nŁódź,1\nGdańsk,5\n".encode("cp1250")
    names, keys, notes = ingest_bytes(data, encoding="cp1250")
    assert names == ["ludność"]
    assert keys == ["Łódź", "Gdańsk"]
    assert "encoding" not in notes


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (b"key,a\nx\x81,1\ny,5\n", {}),
        (b"\xef\xbb\xbfkey,a\ncaf\xe9,1\ny,5\n", {}),
        (b"key,a\ncaf\xe9,1\ny,5\n", {"encoding": "utf-8"}),
        (b"key,a\nx,1\ny,5\n", {"encoding": "hex"}),
    ],
)
def test_undecodable_bytes_name_the_encoding_option(data, options):
    with pytest.raises(UserError, match="`encoding`"):
        ingest_bytes(data, **options)


def test_long_cell_does_not_change_global_field_size_limit():
    limit = csv.field_size_limit()
    cell = '1 "2",' * 50_000
    quoted_cell = cell.replace('"', '""')
    assert ingest_bytes(f'wkt,a\n"{quoted_cell}",1\nPOINT,5\n'.encode())[1] == [cell, "POINT"]
    assert csv.field_size_limit() == limit


def test_real_windows_file_keeps_pound_signs(real_data):
    data = (real_data / "tables/london-ward-profiles.csv").read_bytes()
    assert any("£" in name for name in ingest_bytes(data, where="New code=E05*")[0])
