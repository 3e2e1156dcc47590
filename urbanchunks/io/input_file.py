"""An input file: local, at a URL, or inside zip archives."""

import gzip
import io
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import PurePosixPath
from typing import IO, cast

import fsspec.compression
import fsspec.utils
from isal import igzip_lib

from urbanchunks.engine.storage import filesystem, urls
from urbanchunks.engine.storage.gdal_options import get_remote_options
from urbanchunks.errors import Interruption, RequestDeniedError, UserError
from urbanchunks.io.formats import KINDS_BY_SUFFIX, SIGNATURES_BY_COMPRESSION_SUFFIX
from urbanchunks.redaction import redact

_MAX_SIDECAR_BYTES = 1 << 20
_UNPACKING_ERRORS = (
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    cast("type[Exception]", igzip_lib.IsalError),  # its stub declares an instance
    lzma.LZMAError,
    zstd.ZstdError,
    EOFError,
    NotImplementedError,
)


def _decompress(stream: IO[bytes], suffix: str) -> IO[bytes]:
    """Decompress `stream` if it has the signature of `suffix`. A `.parquet.gz` often has not."""
    signature = SIGNATURES_BY_COMPRESSION_SUFFIX[suffix]
    is_compressed = stream.read(len(signature)) == signature
    stream.seek(0)
    codec = fsspec.utils.infer_compression(f"a{suffix}") if is_compressed else None
    decompressed: IO[bytes] = fsspec.compression.compr[codec](stream, mode="rb")
    return decompressed


@dataclass(frozen=True)
class InputFile:
    """A file or zarr directory, possibly inside zips. `str` redacts URL credentials."""

    location: str
    kind: str
    size_bytes: int
    fingerprint: str  # changes when the file does
    zip_members: tuple[str, ...] = ()  # the member name in each nested zip, outermost first
    is_explicit: bool = True  # named by the user, rather than found in a directory
    parent_directories: tuple[str, ...] = ()  # between the user's directory or glob and `location`

    @classmethod
    def from_location(cls, location: str) -> InputFile:
        """Return a file that was not discovered, and so has no kind, size or fingerprint."""
        return cls(location, kind="", size_bytes=0, fingerprint="")

    def __str__(self) -> str:
        return redact(urls.to_request_url("/".join((self.location, *self.zip_members))))

    @property
    def _stored_path(self) -> PurePosixPath:
        full_path = "/".join((redact(urls.strip_query(self.location)), *self.zip_members))
        return PurePosixPath(full_path.replace("\\", "/"))

    @property
    def compression_suffix(self) -> str:
        """The suffix of a compressed file, such as `.gz`, or else an empty string."""
        suffix = self._stored_path.suffix
        return suffix if suffix.lower() in SIGNATURES_BY_COMPRESSION_SUFFIX else ""

    @property
    def path(self) -> PurePosixPath:
        """The full path with zip members, less any credentials, query or compression suffix."""
        return self._stored_path.with_suffix("") if self.compression_suffix else self._stored_path

    @property
    def is_packed(self) -> bool:
        """Whether the file is compressed or in a zip, so that it has no fast random access."""
        return bool(self.zip_members or self.compression_suffix)

    @property
    def local_path(self) -> str | None:
        """The path at which any library can open the content, unless it is remote or packed."""
        return None if self.is_packed or filesystem.is_url(self.location) else self.location

    @property
    def relative_path(self) -> PurePosixPath:
        """The path relative to the input directory, with zip members. For a file, its name."""
        inside = (member.replace("\\", "/") for member in self.zip_members)
        return PurePosixPath(
            *self.parent_directories, replace(self, zip_members=()).path.name, *inside
        )

    @property
    def suffix(self) -> str:
        """The lower-case extension of the content: `.csv` for `a.CSV.gz`."""
        return self.path.suffix.lower()

    @property
    def gdal_path(self) -> str:
        """The path that GDAL opens, with a `/vsizip/` prefix for each enclosing zip."""
        if not self.is_packed:
            return urls.to_request_url(self.location)
        path = urls.to_vsi_path(self.location)
        # GDAL cannot quote a brace. Without braces, it finds an archive by its suffix.
        quoted = not {"{", "}"} & set("".join((self.location, *self.zip_members[:-1])))
        for member in self.zip_members:
            archive = f"{{{path}}}" if quoted else path
            path = f"/vsizip/{archive}/" + member.replace("\\", "/")
        return f"/vsigzip/{path}" if self.compression_suffix.lower() == ".gz" else path

    @property
    def may_be_remote(self) -> bool:
        """Whether a read may send requests to a server, as for a URL or the sources of a VRT."""
        return filesystem.is_url(self.location) or self.suffix == ".vrt"

    @property
    def gdal_options(self) -> dict[str, str]:
        """The GDAL configuration options with which to read the file."""
        return get_remote_options(self.location) if self.may_be_remote else {}

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file to read its decompressed bytes."""
        try:
            with ExitStack() as stack:
                file = stack.enter_context(filesystem.open_stream(self.location))
                for member in self.zip_members:
                    archive = stack.enter_context(zipfile.ZipFile(file))
                    file = stack.enter_context(archive.open(member))
                if self.compression_suffix:
                    file = stack.enter_context(_decompress(file, self.compression_suffix.lower()))
                yield file
        except _UNPACKING_ERRORS as error:
            raise UserError(f"Cannot unpack {self}: {error}") from error

    def measure_content_bytes(self) -> int:
        """Return the decompressed size, which takes a full read of a compressed file."""
        if not self.compression_suffix:
            return self.size_bytes
        with self.open() as stream:
            return stream.seek(0, io.SEEK_END)

    def read_sidecar(self, suffix: str, max_bytes: int = _MAX_SIDECAR_BYTES) -> bytes | None:
        """Return the start of the file with the same stem and `suffix`, or None if absent."""
        for spelling, compression in product((suffix, suffix.upper()), self._sidecar_compressions):
            try:
                with self._get_sidecar(spelling + compression).open() as file:
                    return file.read(max_bytes)
            except FileNotFoundError, KeyError:
                continue
            except RequestDeniedError:
                filesystem.check_service(self.location)  # the credentials may have expired
                if not filesystem.get_filesystem(self.location).denies_absent_files():
                    raise
        return None

    @property
    def _sidecar_compressions(self) -> list[str]:
        return sorted({"", self.compression_suffix})

    def decompress_to(self, directory: str) -> InputFile:
        """Write the content of a compressed raster, and its sidecars, to `directory`."""
        target = replace(self, location=f"{directory}/{self.path.name}", zip_members=())
        target_filesystem = filesystem.get_filesystem(directory)
        target_filesystem.makedirs(directory, exist_ok=True)
        with self.open() as source, target_filesystem.open(target.location, "wb") as copy:
            shutil.copyfileobj(source, copy)
            size_bytes = source.tell()
        for suffix in (*self._raster_sidecar_suffixes, ".hdr"):
            if content := self.read_sidecar(suffix, max_bytes=-1):
                filesystem.write_bytes(f"{directory}/{self.path.stem}{suffix}", content)
        return replace(target, size_bytes=size_bytes)

    @property
    def _raster_sidecar_suffixes(self) -> list[str]:
        suffix = self.path.suffix
        world_files = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
        return [".prj", f"{suffix}.aux.xml", f"{suffix}.msk", *world_files]

    def _get_sidecar(self, suffix: str) -> InputFile:
        last = self.zip_members[-1] if self.zip_members else self.location
        name = last if self.zip_members else urls.strip_query(last)
        sidecar_name = (
            name.removesuffix(self.path.suffix + self.compression_suffix)
            + suffix
            + last.removeprefix(name)
        )
        if self.zip_members:
            return replace(self, zip_members=(*self.zip_members[:-1], sidecar_name))
        return replace(self, location=sidecar_name)

    def check_gdal_sidecars(self) -> None:
        """Raise `ServiceError` if a remote sidecar fails to load. GDAL would treat it as absent."""
        if not filesystem.is_url(self.location) or self.zip_members:
            return
        if KINDS_BY_SUFFIX.get(self.suffix) == "gdal":
            suffixes = self._raster_sidecar_suffixes
        else:
            suffixes = [".prj", ".cpg", ".dbf"] if self.suffix == ".shp" else []
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.read_sidecar, suffixes))

    def build_read_error(self, message: str) -> UserError:
        """Return the error for a library that does its own I/O, whose failure may be an outage."""
        filesystem.check_service(self.location)
        return (Interruption if self.may_be_remote else UserError)(message)
