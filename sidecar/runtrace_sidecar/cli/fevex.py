"""`runtrace inspect --api`: reads a run from a Fevex host, and prints only its metadata.

Records and events hold prompts and outputs, so each printed field is picked by name and type.
"""

import json
import os
import re
import signal
import time
from collections.abc import Iterator
from typing import Any

import httpx

from runtrace_sidecar.cli.client import http_client, path_segment
from runtrace_sidecar.errors import UserError

Json = dict[str, Any]

_RECONNECT_SECONDS = 0.2
_MAX_LINE_BYTES = 64 * 2**20
_STOPS = re.compile(r"(workflow\.|team\.)?run\.(paused|completed|failed|cancelled)")
_PROBLEMS = {
    "INVALID_CURSOR": "--after must be the id of one of this run's events",
    "INVALID_REQUEST": "the host cannot read the request; check the run id",
    "FORBIDDEN": "access is refused, whether or not the run exists; check FEVEX_API_TOKEN",
    "RUN_NOT_FOUND": "the host has no such run, or has purged it",
    "ROUTE_NOT_FOUND": "--api must be the address under which the host serves /v1/runs",
    "CONNECTION_LIMIT": "the host has too many open streams; try again later",
    "INTERNAL_ERROR": "the host failed; its own log says why",
}


def inspect_fevex(url: str, run_id: str, events: bool, after: str | None, timeout_ms: int) -> None:
    def give_up(*_: object) -> None:
        raise UserError(f"gave up after {timeout_ms} ms; raise --timeout-ms to wait longer")

    if after and not (after.isascii() and after.isprintable()):
        raise UserError(_PROBLEMS["INVALID_CURSOR"])
    # An alarm, since httpx only times each read, and a stream may drip for ever.
    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, timeout_ms / 1000)
    path = f"/v1/runs/{path_segment(run_id)}"
    try:
        with http_client(url, os.environ.get("FEVEX_API_TOKEN"), None) as client:
            _print(_run(client, path))
            if events:
                _follow(client, path, after)
    except httpx.HTTPError as error:
        raise UserError(f"cannot read from the Fevex host ({type(error).__name__})") from None
    except (ValueError, KeyError, AttributeError, RecursionError):
        raise UserError("the answer is not Fevex's; check --api") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _follow(client: httpx.Client, path: str, after: str | None) -> None:
    while True:
        last_type = ""
        for event in _events(client, path, after):
            _print(event)
            after, last_type = event["id"], event["type"]
        # A closed stream alone says nothing: a proxy may have cut it.
        if _STOPS.fullmatch(last_type) or _run(client, path)["status"] != "running":
            return
        time.sleep(_RECONNECT_SECONDS)


def _run(client: httpx.Client, path: str) -> Json:
    record = _checked(client.get(path)).json()
    usage = record.get("usage") or {}
    fields = {
        **_pick(record, str, "id", "sessionId", "parentRunId", "rootRunId"),
        "kind": _text(record, "kind") or "agent",
        "name": _text(record, "agentName", "workflowName", "teamName"),
        **_pick(record, int, "revision"),
        **_pick(record, str, "createdAt", "updatedAt"),
        "status": _pick(record, str, "status")["status"],
        "pauseType": _text(record.get("pause") or {}, "type"),
        "usage": _pick(usage, int, "inputTokens", "outputTokens", "totalTokens") or None,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _events(client: httpx.Client, path: str, after: str | None) -> Iterator[Json]:
    headers = {"last-event-id": after} if after else {}
    with client.stream("GET", f"{path}/events", headers=headers) as response:
        rest = b""
        try:
            # Split on LF alone: text may hold U+2028, at which httpx's own lines would break.
            for chunk in _checked(response).iter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                if len(rest) > _MAX_LINE_BYTES:
                    raise ValueError
                yield from (_event(json.loads(x[5:])) for x in lines if x.startswith(b"data:"))
        except (httpx.RemoteProtocolError, httpx.ReadError):
            return  # Cut off. The caller carries on from the last whole event.


def _event(event: Json) -> Json:
    payload = event.get("payload") or {}
    source = payload.get("source") or {}
    return {
        **_pick(event, int, "sequence"),
        **_pick(event, str, "id", "type", "timestamp"),
        **_pick(payload, int, "step"),
        **_pick(payload, str, "stepId", "delegationId", "toolName"),
        **(
            {"source": _pick(source, str, "kind", "provider", "connectionName", "remoteToolName")}
            if isinstance(source, dict) and source
            else {}
        ),
    }


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    # By its code alone: the detail can quote anything.
    known = (code for code in _PROBLEMS if f'"{code}"'.encode() in response.read())
    if code := next(known, None):
        raise UserError(f"{code}: {_PROBLEMS[code]}")
    cure = "check FEVEX_API_TOKEN" if response.status_code == 401 else "check --api"
    raise UserError(f"the host answers HTTP {response.status_code}; {cure}")


def _pick(source: Json, kind: type, *keys: str) -> Json:
    return {key: source[key] for key in keys if type(source.get(key)) is kind}


def _text(source: Json, *keys: str) -> str | None:
    return next(iter(_pick(source, str, *keys).values()), None)


def _print(line: Json) -> None:
    print(json.dumps(line), flush=True)
