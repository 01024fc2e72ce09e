"""Saving results to NetCDF, and loading them."""

import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import xarray as xr

FORMAT_VERSION = 1


def stamp(kind: str) -> dict[str, str | int]:
    """The attributes that mark a Dataset as one of this package's results."""
    return {"bayes_pips_result": kind, "format_version": FORMAT_VERSION, "bayes_pips_version": version("bayes-pips")}


def _require_result(results: xr.Dataset, what: str) -> None:
    if not isinstance(results, xr.Dataset) or not {"bayes_pips_result", "format_version"} <= set(results.attrs):
        raise ValueError(f"{what} is not a bayes_pips result: it has no format version.")
    if results.attrs["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {results.attrs['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade bayes-pips."
        )


def save(results: xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write runs or a curve, with their configuration. An existing file is replaced only once that succeeds."""
    _require_result(results, "This")
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist.")
    large = (
        name for name, variable in results.data_vars.items() if variable.size > 1000 and variable.dtype.kind in "fib"
    )
    encoding = {name: {"zlib": True, "complevel": 1} for name in large}
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        results.drop_encoding().to_netcdf(draft, engine="h5netcdf", encoding=encoding)
        draft.replace(target)


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read what `save` wrote, into memory."""
    try:
        results = xr.load_dataset(Path(path), engine="h5netcdf")
    except FileNotFoundError:
        raise
    except OSError as error:
        raise ValueError(f"{path} is not a whole NetCDF-4 file: {error}") from error
    _require_result(results, str(path))
    return results
