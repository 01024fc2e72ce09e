"""Files that hold work in progress: a JSON header and named arrays, in NumPy's .npz layout, without pickles."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bayes_pips.io.files import FilePath, replacing
from bayes_pips.io.results import require_known_format, stamp

Arrays = dict[str, np.ndarray]
_HEADER = "header.json"
# What zipfile raises depends on the field that is damaged.
_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, OSError, UnicodeError)


def write_archive(path: FilePath, kind: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_HEADER, json.dumps({**stamp(kind), **header, "arrays": list(arrays)}))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_archive(path: FilePath, kind: str, *, header_only: bool = False) -> tuple[dict[str, Any], Arrays]:
    """Each member has a checksum, and from format 2 the header lists them, so that none is lost unnoticed."""
    with Path(path).open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            header = json.loads(archive.read(_HEADER))
            require_known_format(header, str(path))
            if header["bayes_pips_result"] != kind:
                raise ValueError(f"{path} holds a {header['bayes_pips_result']}, not a {kind}.")
            names = header.get("arrays") or [name[:-4] for name in archive.namelist() if name != _HEADER]
            # zipfile checks a member only if that is read to its end.
            return header, {
                name: np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
                for name in names
                if not header_only
            }
        except _DAMAGE as error:
            raise ValueError(f"{path} is not a whole saved {kind}: {error}") from error


def into_group(group: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {f"{group}/{name}": array for name, array in arrays.items()}


def from_group(group: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {name[len(group) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{group}/")}
