"""`runtrace doctor`: checks what `serve` would use, and says what to change."""

import os
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from importlib.metadata import distributions

from runtrace import __version__
from runtrace.contract import spool
from runtrace.contract.limits import MIB
from runtrace_sidecar.cli.client import http_client
from runtrace_sidecar.cli.terminal import plain
from runtrace_sidecar.errors import UserError
from runtrace_sidecar.exporter.backend import Backend, read_backend
from runtrace_sidecar.exporter.exporter import connect
from runtrace_sidecar.exporter.outcomes import Cause, Refusal
from runtrace_sidecar.exporter.parcels import known_good_span
from runtrace_sidecar.journal import files, schema
from runtrace_sidecar.otlp import fragments
from runtrace_sidecar.server import check_backend_is_set, check_is_free
from runtrace_sidecar.settings import Settings

_PROBE_SECONDS = 2
_PATH = "/v1/traces"
_PORTS = {"grpc": 4317, "http/protobuf": 4318}
# Answers that only a server which speaks the protocol, at that path, gives.
_UNDERSTOOD = (Cause.UNAUTHORIZED, Cause.CERTIFICATE, Cause.BAD_DATA)


def examine(settings: Settings) -> bool:
    checks: dict[str, Callable[[Settings], str]] = {
        "settings": lambda _: "valid",
        "install": _check_install,
        "ports": _check_ports,
        "disk": _check_disk,
        "spool": _check_spool,
        "backend": _check_backend,
    }
    healthy = True
    for name, check in checks.items():
        try:
            verdict, finding = "ok", check(settings)
        except UserError as error:
            healthy, verdict, finding = False, "FIX", str(error)
        print(f"{verdict:4}{name:9}{plain(finding)}", flush=True)
    return healthy


def _check_install(settings: Settings) -> str:
    installed = {each.name for each in distributions()}
    if {"runtrace-plugin", "runtrace-sidecar"} <= installed:
        raise UserError(
            "both runtrace-plugin and runtrace-sidecar are installed, and they share files; "
            "uninstall both, and then install only runtrace-sidecar, which holds the plugin"
        )
    return f"runtrace-sidecar {__version__}"


def _check_spool(settings: Settings) -> str:
    if not settings.sweeps_spool:
        return "is off, so a host that dies may lose its last runs"
    try:
        root = spool.prepare_root(settings.spool_dir)
    except OSError as error:
        raise UserError(f"{error}; name another folder in RUNTRACE_SPOOL_DIR") from None
    if not os.access(root, os.R_OK | os.W_OK | os.X_OK):
        raise UserError(f"cannot read and write {root}; name another in RUNTRACE_SPOOL_DIR")
    return f"{root} can be read and written"


def _check_ports(settings: Settings) -> str:
    try:
        check_is_free(settings)
    except UserError:
        if not _sidecar_is_running(settings):
            raise
        return f"a sidecar is already running, with its metrics on {settings.metrics}"
    return f"{settings.grpc}, {settings.http} and {settings.metrics} are free"


def _sidecar_is_running(settings: Settings) -> bool:
    address = settings.metrics
    if address.host in ("0.0.0.0", "::"):
        address = address._replace(host="localhost")
    try:
        with http_client(str(address), None, _PROBE_SECONDS) as client:
            return "runtrace_build_info" in client.get("/metrics").text
    except Exception:
        return False


def _check_disk(settings: Settings) -> str:
    folder, journal = settings.data_dir.absolute(), settings.data_dir / schema.FILE_NAME
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UserError(f"cannot write to {folder}; choose another --data-dir")
    used = 0
    if journal.exists():
        if damage := files.find_damage(journal):
            raise UserError(f"the journal is damaged ({damage}); the next start salvages it")
        used = journal.stat().st_size
    room = (shutil.disk_usage(existing).free + used) // MIB
    if room < settings.max_disk // MIB:
        raise UserError(f"{folder} has room for only {room:,} MiB; lower --max-disk or free some")
    return f"{folder} has room for {room:,} MiB"


def _check_backend(settings: Settings) -> str:
    backend = read_backend(os.environ, settings.headers_file)
    check_backend_is_set(settings, backend)
    if not backend:
        return "none is set, so runs stay in the journal; set OTEL_EXPORTER_OTLP_ENDPOINT to export"
    test = known_good_span("runtrace doctor", "runtrace-doctor")
    request = fragments.request([test.payload])
    if not (refusal := _send(replace(backend, timeout=backend.timeout or 10), request)):
        return f"{backend} took a test span, in trace {test.trace_id}"
    mistake = None if refusal.cause in _UNDERSTOOD else _find_mistake(backend)
    raise UserError(f"{backend}: {mistake or refusal}")


def _send(backend: Backend, request: bytes) -> Refusal | None:
    with closing(connect(backend)) as transport:
        return transport.send(request)


def _find_mistake(backend: Backend) -> str | None:
    """Try the usual mix-ups on the same host and port."""
    # With no credentials: one of the tries is in plaintext.
    url = backend.url._replace(netloc=backend.authority, query="")
    bare = replace(backend, url=url, headers={}, headers_file=None, timeout=_PROBE_SECONDS)
    [other] = _PORTS.keys() - {backend.protocol}
    scheme = "http" if url.scheme == "https" else "https"
    path = url.path.rstrip("/").removesuffix(_PATH).removesuffix(_PATH) + _PATH
    wrong_protocol = (
        f"set OTEL_EXPORTER_OTLP_PROTOCOL={other}, "
        f"or use the {backend.protocol} port, usually {_PORTS[backend.protocol]}"
    )
    guesses = {
        f"this port speaks {other}; {wrong_protocol}": replace(
            bare, protocol=other, url=url._replace(path=path)
        ),
        f"it speaks {'TLS' if scheme == 'https' else 'plaintext'}; start the endpoint with "
        f"{scheme}://": replace(bare, url=url._replace(scheme=scheme)),
    }
    if backend.protocol != "grpc" and path != url.path:
        advice = (
            f"{_PATH} is doubled; OTEL_EXPORTER_OTLP_ENDPOINT gets it appended, so take it off"
            if url.path.endswith(_PATH)
            else f"{_PATH} is missing; OTEL_EXPORTER_OTLP_TRACES_ENDPOINT is used as is, so add it"
        )
        guesses = {advice: replace(bare, url=url._replace(path=path))} | guesses
    for advice, guess in guesses.items():
        if not (refusal := _send(guess, b"")) or refusal.cause in _UNDERSTOOD:
            return advice
    if url.port == _PORTS[other]:
        return f"no answer, and {url.port} is the usual {other} port; {wrong_protocol}"
    return None
