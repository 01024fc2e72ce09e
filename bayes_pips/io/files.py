"""Writing a file without risk to the one that it replaces. Every file that the package writes goes through here."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO
from uuid import uuid4

import filelock

FilePath = str | os.PathLike[str]


def require_writable(path: FilePath) -> None:
    """Replacing a file needs only the folder's permission, so the file's own is checked here, for root too."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {Path(path).parent} does not exist.")
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    if target.exists() and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(f"{path} is read-only, so it is left as it is. Choose another name.")


@contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A draft to write. Once it is whole and on the disk it takes the place of `path`, with the same permissions."""
    require_writable(path)
    if Path(path).exists() and not Path(path).is_file():
        # A pipe or a device holds nothing to keep, and must not become a file.
        with Path(path).open("wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    draft, old = target.with_name(f".{uuid4().hex}.draft"), target.stat() if target.exists() else None
    try:
        # The successor of a private file is private from its first byte.
        with open(draft, "x+b", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
            yield file
            file.flush()
            if old:
                _inherit_permissions(draft, old)
            os.fsync(file)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror or error}. Any earlier file is unchanged", str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def _inherit_permissions(draft: Path, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        # Any member of the group may set it, but only root may set the owner.
        with suppress(PermissionError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
    draft.chmod(stat.S_IMODE(old.st_mode))


@contextmanager
def locked(lock: Path, what: FilePath, patience: float = 0) -> Iterator[None]:
    """Keep other jobs away from `what`. The system frees the lock of a process that dies."""
    try:
        held = filelock.FileLock(lock).acquire(timeout=patience)
    except filelock.Timeout:
        message = f"{what} is in use by another job. Wait for that to end, or choose another name."
        raise BlockingIOError(errno.EAGAIN, message) from None
    with held:
        try:
            yield
        finally:
            # On Windows an open file cannot be deleted, and the library does it afterwards.
            with suppress(OSError):
                lock.unlink()


@contextmanager
def holding(folder: FilePath | None) -> Iterator[None]:
    """Make a folder if it is missing, and keep it for this job alone. One that cannot be written needs no lock."""
    if folder is not None:
        if Path(folder).exists() and not Path(folder).is_dir():
            raise ValueError(f"{folder} is a file. folder must name a folder, which is made if it is missing.")
        Path(folder).mkdir(parents=True, exist_ok=True)
    if folder is None or not os.access(folder, os.W_OK):
        yield
        return
    with locked(Path(folder, ".lock"), folder):
        yield
