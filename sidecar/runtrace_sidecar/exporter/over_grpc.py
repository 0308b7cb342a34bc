"""OTLP over gRPC."""

import re

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from runtrace import __version__
from runtrace_sidecar.exporter.backend import Backend
from runtrace_sidecar.exporter.outcomes import Cause, Failure, connection_cause

_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_CAUSES = {
    "CANCELLED": Cause.BUSY,
    "ABORTED": Cause.BUSY,
    "OUT_OF_RANGE": Cause.BUSY,
    "DATA_LOSS": Cause.BUSY,
    "DEADLINE_EXCEEDED": Cause.TIMEOUT,
    "RESOURCE_EXHAUSTED": Cause.QUOTA,
    "INVALID_ARGUMENT": Cause.BAD_DATA,
    "UNAUTHENTICATED": Cause.UNAUTHORIZED,
    "PERMISSION_DENIED": Cause.UNAUTHORIZED,
    "UNIMPLEMENTED": Cause.NOT_FOUND,
}


class GrpcTransport:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._channel: grpc.Channel | None = None

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def send(self, request: bytes) -> Failure | None:
        self._channel = self._channel or self._connect()
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(_EXPORT)
        try:
            reply = call(
                request,
                timeout=self._backend.timeout,
                metadata=tuple(self._backend.headers.items()),
                compression=grpc.Compression.Gzip if self._backend.gzip else None,
            )
            rejected = ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans
        except grpc.RpcError as error:
            failure = _classify(error)
            if failure.cause.action == "retry":
                # A new channel connects when we retry, not when gRPC's own backoff says.
                self.close()
            return failure
        except DecodeError:
            return Failure(Cause.NOT_OTLP)
        return Failure(Cause.PARTIAL) if rejected else None

    def _connect(self) -> grpc.Channel:
        backend = self._backend
        secure = backend.url.scheme == "https"
        target = backend.authority + ("" if backend.url.port else ":443" if secure else ":4317")
        proxy = backend.proxy()  # gRPC itself reads only the lower-case variables.
        options = [
            ("grpc.primary_user_agent", f"runtrace-sidecar/{__version__} (Python)"),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
        ]
        if not secure:
            return grpc.insecure_channel(target, options)
        files = (backend.certificate, backend.client_key, backend.client_certificate)
        credentials = grpc.ssl_channel_credentials(*(f.read_bytes() if f else None for f in files))
        return grpc.secure_channel(target, credentials, options)


def _classify(error: grpc.RpcError) -> Failure:
    code, details, delay = error.code().name, error.details() or "", _retry_delay(error)
    if delay is not None and code in ("UNAVAILABLE", "RESOURCE_EXHAUSTED"):
        return Failure(Cause.BUSY, code, delay)
    if code == "RESOURCE_EXHAUSTED" and re.search("large|size|big", details, re.IGNORECASE):
        return Failure(Cause.TOO_LARGE, code)
    if code == "UNAVAILABLE":
        return Failure(connection_cause(details), code)
    if code == "INTERNAL" and "RST_STREAM" in details:  # Cut off, with no answer.
        return Failure(Cause.UNREACHABLE, code)
    return Failure(_CAUSES.get(code, Cause.ERROR), code)


def _retry_delay(error: grpc.RpcError) -> float | None:
    trailers: dict[str, bytes] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
    info = RetryInfo()
    try:
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        if any(detail.Unpack(info) for detail in details):
            return float(info.retry_delay.ToNanoseconds() / 1e9)
    except DecodeError:
        pass
    return None
