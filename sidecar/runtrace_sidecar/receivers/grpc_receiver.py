"""The gRPC door, with health and reflection."""

import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from runtrace.contract import from_protobuf
from runtrace.contract.addresses import EXPORT_METHOD, SERVICE
from runtrace.contract.limits import BATCH_BYTES, MAX_REQUEST_BYTES
from runtrace.contract.refusals import Refused
from runtrace.v1 import runtrace_pb2 as pb
from runtrace_sidecar.errors import UserError
from runtrace_sidecar.ingest.pipeline import Ingest
from runtrace_sidecar.ingest.requests import Request
from runtrace_sidecar.receivers.access import Access
from runtrace_sidecar.settings import Address, Settings

_CODES = {
    "malformed": grpc.StatusCode.INVALID_ARGUMENT,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
    "unauthorized": grpc.StatusCode.UNAUTHENTICATED,
}


def export(ingest: Ingest, body: bytes) -> pb.ExportResponse:
    envelope = from_protobuf.decode_envelope(body)
    report = from_protobuf.decode_report(envelope.report) if envelope.HasField("report") else None
    request = Request(
        envelope.service,
        envelope.batch_id,
        report,
        lambda: envelope.runs[:],
        from_protobuf.decode_run,
        envelope.spool,
    )
    verdict = ingest.submit(request).result()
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


class _Export(grpc.GenericRpcHandler):
    def __init__(self, ingest: Ingest, access: Access) -> None:
        self._ingest = ingest
        self._access = access
        self._handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(
            self._export
        )

    def service(self, details: Any) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if details.method != EXPORT_METHOD:
            return None
        try:
            self._access.check_posting(dict(details.invocation_metadata).get("authorization"))
        except Refused as refusal:
            # As a stream, so that a stranger's body is never read.
            return grpc.stream_unary_rpc_method_handler(
                lambda _, context, refusal=refusal: self._refuse(refusal, context)
            )
        return self._handler

    def _export(self, body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return export(self._ingest, body).SerializeToString()
        except Refused as refusal:
            self._refuse(refusal, context)

    def _refuse(self, refusal: Refused, context: grpc.ServicerContext) -> NoReturn:
        self._ingest.refused_requests[refusal.reason] += 1
        context.set_trailing_metadata((("runtrace-refusal", refusal.reason),))
        context.abort(_CODES[refusal.reason], str(refusal))


class GrpcReceiver:
    def __init__(self, settings: Settings, ingest: Ingest) -> None:
        self._server = grpc.server(
            ThreadPoolExecutor(16, "grpc"),
            [_Export(ingest, Access(settings))],
            options=[
                ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
                # Otherwise a second sidecar would share the port instead of failing.
                ("grpc.so_reuseport", 0),
                # A fixed window, instead of pings to measure a link that is always short.
                ("grpc.http2.bdp_probe", 0),
                ("grpc.http2.lookahead_bytes", 2 * BATCH_BYTES),
            ],
        )
        self._health = health.HealthServicer()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        self.address = self._bind(settings)
        self._server.start()

    def _bind(self, settings: Settings) -> Address:
        address = settings.grpc
        try:
            if settings.tls_cert and settings.tls_key:
                pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
                credentials = grpc.ssl_server_credentials([pair])
                port = self._server.add_secure_port(str(address), credentials)
            else:
                port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise UserError(f"cannot listen on {address}; choose another with --grpc") from None
        return address if address.port is None else address._replace(port=port)

    def close(self, grace: float) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace).wait(2 * grace)


def check_unix_socket_is_free(path: str) -> None:
    """gRPC would silently take the path over from whoever listens there."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(path)
        except OSError:
            return
    raise UserError(f"unix:{path} is in use; choose another with --grpc")
