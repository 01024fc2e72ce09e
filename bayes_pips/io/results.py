"""Saving results to NetCDF, and loading them."""

import io
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xarray as xr

from bayes_pips.io.files import FilePath, replacing
from bayes_pips.io.visited import with_dense_views, without_dense_views

FORMAT_VERSION = 2
installed_version = cache(version)
# From format 2, a result ends with this mark and the SHA-256 of all before it. NetCDF readers ignore both.
_CHECKSUM_MARK, _CHECKSUM_BYTES = b"bayes-pips sha256", 32


def stamp(kind: str) -> dict[str, str | int]:
    """The attributes that mark a Dataset as one of this package's results."""
    release = installed_version("bayes-pips")
    return {"bayes_pips_result": kind, "format_version": FORMAT_VERSION, "bayes_pips_version": release}


def require_known_format(attributes: Mapping[Any, Any], what: str) -> None:
    if not {"bayes_pips_result", "format_version"} <= set(attributes):
        raise ValueError(f"{what} is not a bayes_pips result: it has no format version.")
    if attributes["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {attributes['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade bayes-pips."
        )


def save(results: xr.Dataset | xr.DataTree, path: FilePath) -> None:
    """Write runs, a curve, draws or another result as NetCDF. An existing file is replaced only once that succeeds.

    The file is compressed NetCDF-4 followed by a SHA-256 checksum, so xarray reads it too.
    """
    require_known_format(results.attrs if isinstance(results, xr.Dataset | xr.DataTree) else {}, "This")
    stored: Any
    if isinstance(results, xr.DataTree):
        stored, encoding = results.copy(), {node.path: _compressed(node.dataset) for node in results.subtree}
        stored.attrs = stored.attrs | {"has_groups": 1}
    else:
        stored = without_dense_views(results).drop_encoding()
        encoding = _compressed(stored)
    # HDF5 crashes the process when a write fails, so it never gets to see the disk.
    image = io.BytesIO()
    stored.to_netcdf(image, engine="h5netcdf", encoding=encoding)
    with replacing(path) as file:
        file.write(image.getbuffer())
        file.write(_CHECKSUM_MARK + sha256(image.getbuffer()).digest())


def _compressed(group: xr.Dataset) -> dict[Any, Any]:
    large = (
        name for name, variable in group.data_vars.items() if variable.size > 1000 and variable.dtype.kind in "fib"
    )
    return {name: {"zlib": True, "complevel": 1} for name in large}


def load(path: FilePath) -> Any:
    """Read the Dataset or DataTree that `save` wrote, into memory. A file that has changed since is refused."""
    if Path(path).is_dir() or (content := Path(path).read_bytes()).startswith(b"PK"):
        raise ValueError(
            f"{path} is not a NetCDF file. Open a study with Study.load, and a folder of runs by repeating the "
            "call that made it."
        )
    has_checksum = content.endswith(_CHECKSUM_MARK, 0, -_CHECKSUM_BYTES)
    image = memoryview(content)[: -len(_CHECKSUM_MARK) - _CHECKSUM_BYTES]
    if has_checksum and not content.endswith(sha256(image).digest()):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    try:
        results = xr.load_dataset(io.BytesIO(content), engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is not a whole NetCDF-4 file: {error}") from error
    require_known_format(results.attrs, str(path))
    if not has_checksum and results.attrs["format_version"] > 1:
        raise ValueError(
            f"{path} has no checksum, so it is damaged or another program wrote it. "
            "xarray.load_dataset reads it unchecked."
        )
    if "has_groups" not in results.attrs:
        return with_dense_views(results)
    with xr.open_datatree(io.BytesIO(content), engine="h5netcdf") as tree:
        del tree.load().attrs["has_groups"]
        return tree
