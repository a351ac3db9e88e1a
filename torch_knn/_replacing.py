"""Replaces a file whole, or not at all."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO


def _copy_access(source: os.stat_result, descriptor: int) -> None:
    # Only root may give a file away, and only a member may give it to a group.
    for owner, group in ((-1, source.st_gid), (source.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    os.fchmod(descriptor, stat.S_IMODE(source.st_mode))


def _sync_folder(folder: Path) -> None:
    """Until then, a power cut can undo the renaming. Not every folder can be read and synced."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft beside `path` with the same permissions, which takes its place at the end."""
    # Through a link, the file that it points to is replaced.
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    before = target.stat() if target.exists() else None
    draft = target.with_name(f".torch_knn-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if before else 0o666)) as file:
            if before:
                _copy_access(before, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
        _sync_folder(target.parent)
    finally:
        draft.unlink(missing_ok=True)
