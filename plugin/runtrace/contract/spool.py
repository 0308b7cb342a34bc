"""The spool's layout, and how whoever sweeps it reads it.

The spool holds a folder for each destination. A file in one holds runs that the sidecar has not
acknowledged: `*.pb` is an ExportEnvelope that grows by a run at a time, and `*.jsonl` is a line
with `service` and perhaps `report`, and then a run a line. Names sort by age.

Invariants:
- A file that nobody has written or touched for `STALE_SECONDS` is anyone's to send and delete.
- An append to a deleted file succeeds silently. So a writer trusts an append only if, by the wall
  clock read after it, its last write or touch was less than `LEASE_SECONDS` ago.
- A live writer touches its files whenever it tries to send, since it may hold more of their runs
  in memory than the policy lets it put on disk.
"""

import os
import stat
import tempfile
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from runtrace.contract import framing
from runtrace.v1 import runtrace_pb2 as pb

LEASE_SECONDS = 3
STALE_SECONDS = 4
MAX_AGE_SECONDS = 7 * 86_400
PROTOBUF_SUFFIX, JSON_SUFFIX = ".pb", ".jsonl"
CLAIM_FILE = "sidecar"
"""Holds the id of the sidecar that sweeps this folder."""


class SpoolFile(NamedTuple):
    path: Path
    size: int
    modified_at: float


class Contents(NamedTuple):
    whole: bytes
    """The file up to the end of its last whole record."""
    is_cut_short: bool


def default_root() -> Path:
    return Path(tempfile.gettempdir(), f"runtrace-spool-{os.getuid()}")


def prepare_root(named: Path | None) -> Path:
    """Create the spool if need be. Raises OSError, also if the default one is not ours alone."""
    if named:
        make_shared_folder(named)
        return named
    root = default_root()
    with suppress(FileExistsError):
        root.mkdir(0o700)
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{root} is a link, another user's, or open to others")
    return root


def make_shared_folder(folder: Path) -> None:
    """Open to the group of the folder above it, whatever the umask, if that folder is."""
    with suppress(FileNotFoundError):  # `is_dir` would swallow a signal handler's TimeoutError.
        if stat.S_ISDIR(folder.stat().st_mode):
            return
    folder.mkdir(0o700, parents=True, exist_ok=True)
    above = folder.parent.stat().st_mode
    if above & stat.S_IWGRP and not above & stat.S_ISVTX:
        with suppress(PermissionError):  # Another user made it at this very moment.
            folder.chmod(0o770 | above & stat.S_ISGID)


def tcp_folder_name(host: str, port: int) -> str:
    return f"{quote(host.lower(), safe='')}_{port}"


def unix_folder_name(path: str) -> str:
    return f"unix-{sha256(os.fsencode(os.path.abspath(path))).hexdigest()[:32]}"


def list_files(folder: Path, suffixes: Collection[str]) -> list[SpoolFile]:
    """The oldest first. Links and other odd entries are passed over."""
    files = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if os.path.splitext(entry.name)[1] in suffixes:
                with suppress(FileNotFoundError):
                    found = entry.stat(follow_symlinks=False)
                    if stat.S_ISREG(found.st_mode):
                        files.append(SpoolFile(Path(entry.path), found.st_size, found.st_mtime))
    return sorted(files)


def read_file(path: Path) -> Contents:
    data = path.read_bytes()
    if path.suffix == JSON_SUFFIX:
        end = data.rfind(b"\n") + 1
    else:
        end = framing.end_of_whole_fields(data, pb.ExportEnvelope.DESCRIPTOR.fields_by_number)
    return Contents(data[:end], end < len(data))
