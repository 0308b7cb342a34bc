"""An OTLP backend on real sockets, over gRPC or HTTP, that misbehaves on request."""

import gzip
import socket
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.support.otlp import spans_in
from tests.support.waiting import free_port, until

PROTOCOLS = ["grpc", "http/protobuf"]
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.UNIMPLEMENTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}


@dataclass
class Reply:
    """An answer in HTTP's terms; the gRPC side gives its equivalent."""

    status: int = 200
    retry_after: int | None = None
    rejected_spans: int = 0
    headers: dict = field(default_factory=dict)
    body: bytes | None = None
    reset: bool = False

    def encoded(self):
        partial = {"rejected_spans": self.rejected_spans}
        answer = ExportTraceServiceResponse(partial_success=partial).SerializeToString()
        return answer if self.body is None else self.body


class Backend:
    """`behaviour(body)` may block, and returns a Reply or, to accept the request, None."""

    def __init__(self, protocol="http/protobuf", tls=None):
        self.protocol = protocol
        self.port = free_port()
        self.behaviour = lambda body: None
        self.token = None
        self.accepted = []
        self.headers = []
        self.released = threading.Event()
        self._tls = tls
        self._server = None

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def env(self):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
        }

    def spans(self, at_least=0):
        def enough():
            spans = [span for body in list(self.accepted) for span in spans_in(body)]
            return len(spans) >= at_least and [spans]

        return until(enough)[0]

    def run_ids(self):
        return [span.run_id for span in self.spans() if span.run_id]

    def hang(self, body):
        self.released.wait(100)
        return Reply(503)

    def heal(self):
        self.behaviour = lambda body: None
        self.released.set()

    def answer(self, body, headers):
        self.headers.append(headers)
        if self.token and headers.get("authorization") != self.token:
            return Reply(401)
        reply = Reply(413) if len(body) > 4 * 2**20 else self.behaviour(body)
        if reply is None:
            self.accepted.append(body)
        return reply or Reply()

    def start(self):
        self._server = self._start_grpc() if self.protocol == "grpc" else self._start_http()
        return self

    def stop(self):
        self.released.set()
        if isinstance(self._server, ThreadingHTTPServer):
            self._server.shutdown()
            self._server.server_close()
        elif self._server:
            self._server.stop(0).wait()
        self._server = None

    def _start_grpc(self):
        def export(body, context):
            reply = self.answer(body, dict(context.invocation_metadata()))
            if reply.reset:
                context.cancel()
            if reply.retry_after is not None:
                status = Status(code=_CODES[reply.status].value[0])
                status.details.add().Pack(RetryInfo(retry_delay={"seconds": reply.retry_after}))
                trailer = ("grpc-status-details-bin", status.SerializeToString())
                context.set_trailing_metadata([trailer])
            if reply.status != 200:
                context.abort(
                    _CODES[reply.status],
                    (reply.body or b"too large" * (reply.status == 413)).decode(),
                )
            return reply.encoded()

        service = grpc.method_handlers_generic_handler(
            "opentelemetry.proto.collector.trace.v1.TraceService",
            {"Export": grpc.unary_unary_rpc_method_handler(export)},
        )
        server = grpc.server(ThreadPoolExecutor(16), [service])
        address = f"127.0.0.1:{self.port}"
        if tls := self._tls:
            pair = (tls.key.read_bytes(), tls.cert.read_bytes())
            clients = tls.ca.read_bytes() if tls.mutual else None
            server.add_secure_port(
                address, grpc.ssl_server_credentials([pair], clients, tls.mutual)
            )
        else:
            server.add_insecure_port(address)
        server.start()
        return server

    def _start_http(self):
        server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        server.backend = self
        server.handle_error = lambda *_: None
        if tls := self._tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.cert, tls.key)
            if tls.mutual:
                context.load_verify_locations(tls.ca)
                context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return server


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        size = int(self.headers["content-length"])
        if len(body := self.rfile.read(size)) < size:
            return
        if self.headers["content-encoding"] == "gzip":
            body = gzip.decompress(body)
        headers = {name.lower(): value for name, value in self.headers.items()}
        found = self.path.endswith("/v1/traces") and self.path.count("/v1/") == 1
        reply = self.server.backend.answer(body, headers) if found else Reply(404)
        self.send_response(reply.status)
        if reply.retry_after is not None:
            self.send_header("retry-after", reply.retry_after)
        for header in ({"content-type": "application/x-protobuf"} | reply.headers).items():
            self.send_header(*header)
        self.send_header("content-length", len(reply.encoded()) + 100 * reply.reset)
        with suppress(OSError):
            self.end_headers()
            self.wfile.write(reply.encoded())
        if reply.reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True

    def do_CONNECT(self):
        """Standing in for a proxy, it notes the attempt and refuses."""
        self.server.backend.headers.append(dict(self.headers))
        self.send_error(502)

    def log_message(self, *_):
        pass
