"""The OTLP resource and scope that spans are sent under."""

from msgspec import Struct
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.sdk.resources import OTELResourceDetector

from runtrace.contract.limits import MAX_FIELD_CHARS
from runtrace_sidecar.otlp.fragments import Memo
from runtrace_sidecar.otlp.values import key_value

# Nothing of this process, not even its version: Jaeger merges a span that two sidecars sent
# only if the copies are identical.
SCOPE = InstrumentationScope(name="runtrace").SerializeToString()


class Origin(Struct, frozen=True, gc=False):
    """What a client says of itself."""

    service: str
    version: str | None = None
    environment: str | None = None


class Resources:
    """OTEL_RESOURCE_ATTRIBUTES and OTEL_SERVICE_NAME, with what each client says on top."""

    def __init__(self) -> None:
        self._attributes = dict(OTELResourceDetector().detect().attributes)
        self.default_service = str(self._attributes.get("service.name") or "unknown_service")
        self.encoded = Memo(self._encode)

    def service(self, claimed: str | None) -> str:
        return (claimed or self.default_service)[:MAX_FIELD_CHARS]

    def _encode(self, origin: Origin) -> bytes:
        said = {
            "service.name": origin.service,
            "service.version": origin.version,
            "deployment.environment.name": origin.environment,
        }
        attributes = self._attributes | {key: value for key, value in said.items() if value}
        pairs = [key_value(key, value) for key, value in sorted(attributes.items())]
        return Resource(attributes=pairs).SerializeToString()
