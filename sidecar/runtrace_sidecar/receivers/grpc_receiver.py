"""The gRPC door, with health and reflection."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from runtrace.contract import from_protobuf
from runtrace.contract.addresses import SERVICE
from runtrace.contract.limits import MAX_REQUEST_BYTES
from runtrace.contract.refusals import Malformed, Refused
from runtrace.v1 import runtrace_pb2 as pb
from runtrace_sidecar.errors import UserError
from runtrace_sidecar.ingest.pipeline import Ingest
from runtrace_sidecar.ingest.requests import HUGE_BYTES, PROTOBUF, Request, Verdict
from runtrace_sidecar.receivers.access import Access
from runtrace_sidecar.receivers.uploads import Body, Uploads
from runtrace_sidecar.receivers.web_server import GRACE_SECONDS
from runtrace_sidecar.settings import Address, Settings

_CODES = {
    "malformed": grpc.StatusCode.INVALID_ARGUMENT,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
    "unauthorized": grpc.StatusCode.UNAUTHENTICATED,
}
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Otherwise a second sidecar would share the port instead of failing.
    ("grpc.so_reuseport", 0),
    # A fixed window, instead of pings to measure a link that is always short. It is all that a call
    # can make us hold before it is its turn.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 128 * 1024),
    ("grpc.max_concurrent_streams", 64),
    ("grpc.server_handshake_timeout_ms", 5000),
    ("grpc.max_connection_idle_ms", 60_000),
]


def is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a call is cancelled just as we answer, which clients can repeat."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def read_request(body: bytes) -> Request:
    envelope = from_protobuf.decode_envelope(body)
    report = from_protobuf.decode_report(envelope.report) if envelope.HasField("report") else None
    runs = envelope.runs[:]  # Copies, so that the envelope can go.
    return Request(
        envelope.service,
        envelope.batch_id,
        report,
        lambda: runs,
        PROTOBUF,
        envelope.spool,
    )


def answer(ingest: Ingest, verdict: Verdict) -> pb.ExportResponse:
    policy = ingest.policy
    response = pb.ExportResponse(
        accepted=verdict.accepted,
        duplicates=verdict.duplicates,
        policy=pb.Policy(content=policy.content, attributes=policy.allowed, redact=policy.redact),
        sidecar_id=verdict.sidecar_id,
    )
    for index, bad in sorted(verdict.rejected.items()):
        issue = pb.Issue(path=bad.path, message=bad.message)
        response.rejected.add(index=index, run_id=bad.run_id, reason=bad.reason, issues=[issue])
    return response


class _Export:
    def __init__(self, ingest: Ingest, access: Access, uploads: Uploads) -> None:
        self._ingest = ingest
        self._access = access
        self._uploads = uploads

    async def call(self, _: object, context: Any) -> bytes:
        """Declared as a stream, so that a body is read only when we ask for it."""

        async def receive() -> Body:
            if not isinstance(body := await context.read(), bytes):
                raise Malformed("the call holds no request")
            return Body(body, is_huge=len(body) > HUGE_BYTES)

        try:
            self._access.check_posting(dict(context.invocation_metadata()).get("authorization"))
            verdict = await self._uploads.take(
                MAX_REQUEST_BYTES, receive, lambda body: self._ingest.submit(read_request(body))
            )
        except Refused as refusal:
            self._ingest.refused_requests[refusal.reason] += 1
            context.set_code(_CODES[refusal.reason])
            context.set_details(str(refusal))
            context.set_trailing_metadata((("runtrace-refusal", refusal.reason),))
            return b""
        return answer(self._ingest, verdict).SerializeToString()


@asynccontextmanager
async def serving(
    settings: Settings, ingest: Ingest, uploads: Uploads, max_connections: int
) -> AsyncIterator[Address]:
    export = _Export(ingest, Access(settings), uploads)
    methods: dict[str, Any] = {"Export": grpc.stream_unary_rpc_method_handler(export.call)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)],
        options=[*_OPTIONS, ("grpc.max_allowed_incoming_connections", max_connections)],
    )
    checks = health.aio.HealthServicer()
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    services = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    address = _bind(server, settings)
    await server.start()
    try:
        yield address
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(GRACE_SECONDS)


def _bind(server: grpc.aio.Server, settings: Settings) -> Address:
    address = settings.grpc
    try:
        if settings.tls_cert and settings.tls_key:
            pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
            port = server.add_secure_port(str(address), grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise UserError(f"cannot listen on {address}; choose another with --grpc") from None
    return address if address.port is None else address._replace(port=port)


def check_unix_socket_is_free(path: str) -> None:
    """gRPC would silently take the path over from whoever listens there."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(path)
        except OSError:
            return
    raise UserError(f"unix:{path} is in use; choose another with --grpc")
