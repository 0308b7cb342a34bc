"""Decides which of the spool's folders hold runs that are meant for this sidecar.

A folder is ours if its name is one of our addresses, or if a request has brought a run that lies
in it, as one does through a proxy. We then write our id into it, and so know it again.
"""

import functools
import ipaddress
import os
import re
import socket
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from urllib.parse import unquote

from runtrace.contract import spool
from runtrace.contract.logs import ThrottledLog
from runtrace_sidecar.settings import Address

SUFFIXES = (spool.PROTOBUF_SUFFIX, spool.JSON_SUFFIX)
_NAME = re.compile(r"[\w%~-][\w%~.-]{0,254}", re.ASCII)
_TCP_NAME = re.compile(r"(.+)_(\d+)")
_FILES_TO_SEARCH = 3


class SpoolFolders:
    def __init__(self, named_root: Path | None, journal_id: str) -> None:
        self.problem: str | None = None
        self._named_root = named_root
        self._journal_id = journal_id
        self._addresses: list[Address] = []
        self._id = ""
        self._claimed: set[str] = set()
        self._log = ThrottledLog(interval=3600)

    def listen_at(self, addresses: list[Address]) -> None:
        """The id changes with the addresses, so that an old address's folder is no longer ours."""
        self._addresses = addresses
        self._id = sha256(repr((self._journal_id, addresses)).encode()).hexdigest()[:24]
        self._claimed = {folder.name for folder in self._folders() if self._has_our_id(folder)}

    def ours(self) -> list[Path]:
        found = []
        for folder in self._folders():
            if self._is_our_address(folder.name):
                found.append(folder)
                if folder.name not in self._claimed:
                    self._claimed.add(folder.name)
                    with suppress(OSError):
                        self._write_id(folder)
            elif folder.name in self._claimed and self._has_our_id(folder):
                found.append(folder)
        return found

    def claim(self, name: str, run_id: str) -> str:
        """Our id if the folder is ours, given a run that its writer has sent us, or else ""."""
        if not (self._id and _NAME.fullmatch(name) and (root := self._root())):
            return ""
        folder = root / name
        with suppress(OSError):
            if not self._has_our_id(folder):
                if folder.is_symlink() or not (run_id and _holds(folder, run_id)):
                    return ""
                self._write_id(folder)
            self._claimed.add(name)
            return self._id
        return ""

    def _root(self) -> Path | None:
        try:
            root, self.problem = spool.prepare_root(self._named_root), None
        except OSError as error:
            root, self.problem = None, f"cannot use the spool: {error}"
            self._log.warn("root", f"{self.problem}. A host that dies may lose its last runs")
        return root

    def _folders(self) -> list[Path]:
        with suppress(OSError):
            if root := self._root():
                with os.scandir(root) as entries:
                    return [
                        Path(each.path) for each in entries if each.is_dir(follow_symlinks=False)
                    ]
        return []

    def _has_our_id(self, folder: Path) -> bool:
        with suppress(OSError), open(folder / spool.CLAIM_FILE, "rb", opener=_plain_file) as file:
            return file.read(100) == self._id.encode()
        return False

    def _write_id(self, folder: Path) -> None:
        path = folder / spool.CLAIM_FILE
        path.unlink(missing_ok=True)
        with path.open("x") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(self._id)

    def _is_our_address(self, name: str) -> bool:
        tcp = _TCP_NAME.fullmatch(name)
        for address in self._addresses:
            if address.port is None:
                if name == spool.unix_folder_name(address.host):
                    return True
            elif tcp and tcp[2] == str(address.port) and _reaches(unquote(tcp[1]), address.host):
                return True
        return False


def _plain_file(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _holds(folder: Path, run_id: str) -> bool:
    """A writer sends its oldest runs first, but a dead one's files may be older still."""
    files = spool.list_files(folder, SUFFIXES)
    likely = dict.fromkeys(files[::-1][:_FILES_TO_SEARCH] + files[:_FILES_TO_SEARCH])
    for file in likely:
        with suppress(OSError):
            if run_id.encode() in file.path.read_bytes():
                return True
    return False


def _reaches(host: str, listening_on: str) -> bool:
    """Whether a connection from this machine to `host` comes to a listener on `listening_on`."""
    listening = _resolve(listening_on)
    if any(ipaddress.ip_address(each).is_unspecified for each in listening):
        return any(map(_is_of_this_machine, _resolve(host)))
    return not listening.isdisjoint(_resolve(host))


@functools.lru_cache(maxsize=256)
def _resolve(host: str) -> frozenset[str]:
    try:
        return frozenset(str(address[0]) for *_, address in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):
        return frozenset()


@functools.lru_cache(maxsize=256)
def _is_of_this_machine(ip: str) -> bool:
    with (
        suppress(OSError),
        socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe,
    ):
        probe.bind((ip, 0))
        return True
    return False
