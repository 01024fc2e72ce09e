"""Keeping compiled code between processes, in JAX's own cache."""

import os
import warnings
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from bayes_pips.checks import number


def cache_compilations(folder: str | os.PathLike[str] | None = None, *, megabytes: float = 500) -> Path | None:
    """Keep compiled code on disk, as the command does, so that a later process need not compile it.

    It changes JAX's settings for the whole process. A cache that is damaged or cannot be written only costs time.

    Args:
        folder: By default `BAYES_PIPS_CACHE`, or the folder that JAX already has, or `bayes-pips` in the user's cache
            folder. If `BAYES_PIPS_CACHE` is empty, there is none.
        megabytes: Past this size, the code that has gone unused for longest is deleted.

    Returns:
        The folder, or None if it cannot be used. What it holds gets run, so it must be closed to other users.
    """
    limit = int(1e6 * number("megabytes", megabytes, positive=True))
    folder = os.environ.get("BAYES_PIPS_CACHE") if folder is None else folder
    if folder is None and (own := jax.config.values["jax_compilation_cache_dir"]):
        return Path(own)
    if folder == "":
        return None
    path = Path(folder or platformdirs.user_cache_dir("bayes-pips", appauthor=False)).expanduser().absolute()
    try:
        _prepare(path)
    except OSError as error:
        warnings.warn(f"Compiled code will not be kept: {error}", stacklevel=2)
        return None
    # JAX compiles again after either error.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_compilation_cache_max_size", limit)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    return path


def _prepare(path: Path) -> None:
    path.mkdir(0o700, parents=True, exist_ok=True)
    status = path.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {path}")
    # A write that was cut short leaves an entry without its time of use, and JAX would then never add another.
    for entry in path.glob("*-" + "?" * 64 + "-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)
