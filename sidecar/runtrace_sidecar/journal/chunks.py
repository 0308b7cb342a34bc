"""Encoded spans as the journal stores them: compressed, with a checksum."""

import sqlite3
import threading
from typing import NamedTuple

import zstandard


class Damaged(Exception):
    pass


class Payload(NamedTuple):
    """An encoded Resource and InstrumentationScope, and entries of `ScopeSpans.spans`."""

    resource: bytes
    scope: bytes
    spans: bytes

    def cut(self, start: int, length: int) -> "Payload":
        return self._replace(spans=self.spans[start : start + length])


class Chunk(NamedTuple):
    resource: bytes
    scope: bytes
    compressed_spans: bytes

    @classmethod
    def of(cls, payload: Payload) -> "Chunk":
        # Spans repeat most of their bytes, so this costs less CPU than the writing that it saves.
        return cls(payload.resource, payload.scope, compress(payload.spans))

    @property
    def size(self) -> int:
        return sum(map(len, self))


def write_chunk(db: sqlite3.Connection, chunk_id: int, chunk: Chunk) -> None:
    db.execute("INSERT INTO chunks VALUES (?, ?, ?, ?)", (chunk_id, *chunk))


def read_chunk(db: sqlite3.Connection, chunk_id: int) -> Payload:
    """Raises Damaged."""
    query = "SELECT resource, scope, spans FROM chunks WHERE id = ?"
    if not (row := db.execute(query, (chunk_id,)).fetchone()):
        raise Damaged("stored spans are missing: the disk has damaged them")
    chunk = Chunk(*row)
    return Payload(chunk.resource, chunk.scope, decompress(chunk.compressed_spans))


def compress(data: bytes) -> bytes:
    return _codecs.compressor.compress(data)


def decompress(data: bytes) -> bytes:
    try:
        return _codecs.decompressor.decompress(data)
    except (zstandard.ZstdError, MemoryError):
        raise Damaged("stored spans fail their checksum: the disk has damaged them") from None


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=-1, write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()
