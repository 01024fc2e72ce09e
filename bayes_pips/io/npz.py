"""Named arrays from a NumPy archive, without pickle."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from bayes_pips.io.columns import Schema
from bayes_pips.memory import require_memory


def read_arrays(path: Path, schema: Schema, by_name: bool = False) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays that fill the schema's roles, by role or `by_name`, and the names of the others, which stay packed."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            names = [member.removesuffix(".npy") for member in members]
            wanted = {role: members[position] for role, position in schema.match(names).items()}
            size = sum(_loaded_size(archive, member) for member in wanted.values())
            require_memory(3.0 * size, f"Reading {path.name}", "Use a table instead.")
            arrays = {}
            for role, member in wanted.items():
                with archive.open(member) as file:
                    arrays[member.removesuffix(".npy") if by_name else role] = npy.read_array(file, allow_pickle=False)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path.name} is not an intact .npz file ({error}). Use numpy.savez.") from error
    return arrays, [names[position] for position in schema.unused(names)]


def _loaded_size(archive: zipfile.ZipFile, member: str) -> int:
    """The bytes that an array takes as 64-bit floats, from its header alone."""
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(
            f"The array {member.removesuffix('.npy')!r} holds pickled Python objects, which could run code "
            "when loaded. Save it as a dense array of numbers or text."
        )
    return math.prod(shape) * max(dtype.itemsize, 8)
