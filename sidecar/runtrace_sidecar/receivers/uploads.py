"""Bounds the bytes of all requests that are being received, or wait for their commit.

A request first reserves the most that it may turn out to be. While others wait for room, one that
is slow to arrive is cut off, and the newest waiter goes first. So stalled clients, however many,
hold up a healthy one only for a moment. A huge request takes ten times its size to process, so
all others together may hold only a little meanwhile.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from runtrace.contract.limits import MAX_REQUEST_BYTES, MIB
from runtrace.contract.refusals import Unavailable
from runtrace_sidecar.ingest.requests import HUGE_BYTES, Verdict

MAX_BYTES = 2 * MAX_REQUEST_BYTES + 8 * MIB
_BESIDE_HUGE_BYTES = 2 * HUGE_BYTES
_OVERHEAD = 32 * 1024
_MAX_WAITING = 128
_WAIT_SECONDS = 8  # Less than a plugin's deadline, so that it is told why.
_BODY_SECONDS, _BODY_SECONDS_IF_OTHERS_WAIT = 60, 2
_BUSY = "too many large or slow requests at once"


class Body(NamedTuple):
    data: bytes
    is_huge: bool
    """It is, or unzips to, more than `HUGE_BYTES`."""


@dataclass(eq=False)
class _Upload:
    size: int
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    admitted_at: float | None = None
    turn: anyio.Event = field(default_factory=anyio.Event)
    alone: anyio.Event = field(default_factory=anyio.Event)


class Uploads:
    """Used on one event loop."""

    def __init__(self) -> None:
        self._free = MAX_BYTES
        self._waiting: list[_Upload] = []
        self._huge: list[_Upload] = []
        """Received. The first is in the pipeline, or next to go there."""
        self._receiving: set[_Upload] = set()

    async def take(
        self,
        most_bytes: int,
        receive: Callable[[], Awaitable[Body]],
        submit: Callable[[bytes], Future[Verdict]],
    ) -> Verdict:
        """Raises Refused."""
        upload = _Upload(most_bytes + _OVERHEAD)
        try:
            await self._wait_for_room(upload)
            body = await self._receive(upload, receive)
            if body.is_huge:
                await upload.alone.wait()
            answer = submit(body.data)
            del body
        except BaseException:
            self._release(upload)
            raise
        # The pipeline holds the request until it answers, even if the client has left by then.
        verdict = asyncio.wrap_future(answer)
        verdict.add_done_callback(lambda _: self._release(upload))
        return await asyncio.shield(verdict)

    async def _wait_for_room(self, upload: _Upload) -> None:
        if self._fits(upload):
            return self._admit(upload)
        self._waiting.append(upload)
        if len(self._waiting) > _MAX_WAITING:
            self._waiting.pop(0).turn.set()
        self._share_out()
        with anyio.move_on_after(_WAIT_SECONDS):
            await upload.turn.wait()
        if upload.admitted_at is None:
            raise Unavailable(_BUSY)

    def _fits(self, upload: _Upload) -> bool:
        return upload.size <= (self._room_beside_huge() if self._huge else self._free)

    def _room_beside_huge(self) -> int:
        held_by_others = MAX_BYTES - self._free - self._huge[0].size
        return _BESIDE_HUGE_BYTES - held_by_others

    def _admit(self, upload: _Upload) -> None:
        self._free -= upload.size
        upload.admitted_at = anyio.current_time()
        upload.scope.deadline = upload.admitted_at + _BODY_SECONDS
        self._receiving.add(upload)
        upload.turn.set()

    async def _receive(self, upload: _Upload, receive: Callable[[], Awaitable[Body]]) -> Body:
        with upload.scope:
            body = await receive()
            self._receiving.remove(upload)
            size = len(body.data) + _OVERHEAD
            if body.is_huge:
                if self._huge and size + sum(each.size for each in self._huge[1:]) > HUGE_BYTES:
                    del body  # The refusal's traceback would keep it.
                    raise Unavailable(_BUSY)
                self._huge.append(upload)
            self._resize(upload, size)
            return body
        raise Unavailable("the body did not arrive in time")

    def _release(self, upload: _Upload) -> None:
        self._receiving.discard(upload)
        if upload in self._huge:
            self._huge.remove(upload)
            if upload.alone.is_set():  # Others get a turn before the next huge one.
                self._free, upload.size = self._free + upload.size, 0
                self._admit_waiting(lambda each: each.size <= self._free)
        if upload.admitted_at is not None:
            self._resize(upload, 0)
        elif upload in self._waiting:
            self._waiting.remove(upload)

    def _resize(self, upload: _Upload, size: int) -> None:
        self._free += upload.size - size
        upload.size = size
        self._share_out()

    def _admit_waiting(self, fits: Callable[[_Upload], bool]) -> None:
        for upload in self._waiting[::-1]:
            if fits(upload):
                self._waiting.remove(upload)
                self._admit(upload)

    def _share_out(self) -> None:
        self._admit_waiting(self._fits)
        if self._huge and self._room_beside_huge() >= 0:
            self._huge[0].alone.set()
        for upload in self._receiving if self._waiting or self._huge else ():
            upload.scope.deadline = (upload.admitted_at or 0) + _BODY_SECONDS_IF_OTHERS_WAIT
