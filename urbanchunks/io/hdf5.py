"""HDF5, NetCDF-4 and MATLAB 7.3 files: their optional dependency, and links to other files."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile


class Hdf5ImportError(UserError):
    """h5py or h5netcdf is not installed."""


def import_hdf5_module(module_name: str, file: InputFile) -> ModuleType:
    """Import `h5py` or `h5netcdf`, or raise an error that says how to install it."""
    try:
        importlib.import_module("h5py")  # h5netcdf imports without it, and fails later
        return importlib.import_module(module_name)
    except ImportError as error:
        raise Hdf5ImportError(
            f"Reading {file} requires {error.name}, which is not installed. Install the `hdf5` "
            "extra on Python 3.14: h5py has no wheel for Python 3.15, so the extra omits it there."
        ) from None


def list_hdf5_objects(root: Any, file: InputFile) -> list[str]:
    """Return the names of the groups and datasets in `root`, including external links."""
    h5py = import_hdf5_module("h5py", file)
    names: list[str] = []
    links: dict[str, object] = {}
    root.visit(names.append)
    root.visititems_links(links.__setitem__)
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            _check_linked_dataset(file, link.filename, link.path)
            names.append(name)
    return names


def check_virtual_sources(dataset: Any, file: InputFile) -> None:
    """Raise `UserError` if a virtual dataset lacks a source, which HDF5 would read as zeros."""
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for file_name, name in dict.fromkeys((each.file_name, each.dset_name) for each in sources):
        if file_name != "." and "%b" not in file_name + name:  # the file itself, or a pattern
            _check_linked_dataset(file, file_name, name)


def _check_linked_dataset(file: InputFile, file_name: str, name: str) -> None:
    if not file.local_path:
        raise UserError(f"{file} links to {file_name}. Put both, unpacked, in a local directory.")
    directory, path = Path(file.local_path).parent, Path(file_name)
    for candidate in filter(Path.is_file, (directory / path, directory / path.name, path)):
        with import_hdf5_module("h5py", file).File(candidate) as source:
            if name in source:
                return
    raise UserError(f"{file} links to {name} in {file_name}, which cannot be found.")
