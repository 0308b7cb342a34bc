"""Declares the commands and their options."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from platformdirs import user_state_path

from runtrace import __version__
from runtrace.contract.addresses import DEFAULT_GRPC, DEFAULT_HTTP, DEFAULT_METRICS
from runtrace.contract.content import CONTENT_KINDS, content_kinds
from runtrace_sidecar.errors import UserError
from runtrace_sidecar.settings import (
    DEFAULT_HOST_TIMEOUT,
    Address,
    Settings,
    parse_origin,
    parse_size,
)

# gRPC reads this once, when it loads. Its own log would only repeat ours, less clearly.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

# No pretty exceptions: they can show local variables, and with them tokens and content.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _setting(name: str, metavar: str | None, help: str) -> Any:
    variable = f"RUNTRACE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, metavar=metavar, help=help)


To = Annotated[
    str,
    typer.Option("--to", envvar="RUNTRACE_URL", metavar="URL", help="The sidecar's HTTP address."),
]
DEFAULT_URL = f"http://{DEFAULT_HTTP}"


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def runtrace(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Trace AI agent runs to any OTLP backend, and count every loss."""


def _settings(
    grpc: Annotated[
        str, _setting("grpc", "HOST:PORT", "gRPC ingest; or unix:PATH.")
    ] = DEFAULT_GRPC,
    http: Annotated[
        str, _setting("http", "HOST:PORT", "JSON ingest, the read API and the page.")
    ] = DEFAULT_HTTP,
    metrics: Annotated[
        str, _setting("metrics", "HOST:PORT", "/metrics, /healthz and /readyz.")
    ] = DEFAULT_METRICS,
    data_dir: Annotated[
        Path | None,
        _setting("data-dir", "DIR", "The journal's folder. Default: your state folder."),
    ] = None,
    max_disk: Annotated[str, _setting("max-disk", "SIZE", "The journal's size limit.")] = "1GiB",
    content: Annotated[
        list[str] | None,
        _setting("content", "KIND", f"Export this content: all, {', '.join(CONTENT_KINDS)}."),
    ] = None,
    allow_attribute: Annotated[
        list[str] | None, _setting("allow-attribute", "KEY", "Export this attribute too.")
    ] = None,
    redact: Annotated[
        list[str] | None,
        _setting("redact", "PATTERN", "Mask this in content too: email, or a regular expression."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _setting("allow-origin", "ORIGIN", "Let this web origin post runs.")
    ] = None,
    token: Annotated[str | None, _setting("token", "TOKEN", "Needed to post runs.")] = None,
    admin_token: Annotated[
        str | None, _setting("admin-token", "TOKEN", "Needed to read runs and to retry.")
    ] = None,
    tls_cert: Annotated[
        Path | None, _setting("tls-cert", "FILE", "Serve --grpc and --http over TLS.")
    ] = None,
    tls_key: Annotated[Path | None, _setting("tls-key", "FILE", "The certificate's key.")] = None,
    require_backend: Annotated[
        bool, _setting("require-backend", None, "Refuse to start with no OTLP endpoint.")
    ] = False,
    trace_url: Annotated[
        str | None,
        _setting("trace-url", "URL", "A trace's address in the backend's UI, with {traceId}."),
    ] = None,
    headers_file: Annotated[
        Path | None,
        _setting("headers-file", "FILE", "Headers for the backend, read again when they change."),
    ] = None,
    spool_dir: Annotated[
        str | None,
        _setting("spool-dir", "DIR", "The plugins' spool, or false. Default: the same as theirs."),
    ] = None,
    host_timeout: Annotated[
        float, _setting("host-timeout", "SECONDS", "End the open runs of a host this long silent.")
    ] = DEFAULT_HOST_TIMEOUT,
) -> Settings:
    try:
        kinds = content_kinds(_listed(content))
    except ValueError as error:
        raise UserError(f"--content: {error}") from None
    return Settings(
        grpc=Address.parse("--grpc", grpc),
        http=Address.parse("--http", http),
        metrics=Address.parse("--metrics", metrics),
        data_dir=(data_dir or user_state_path("runtrace")).expanduser(),
        max_disk=parse_size(max_disk),
        content=kinds,
        allowed_attributes=frozenset(_listed(allow_attribute)),
        redact=tuple(redact or ()),  # Not split at commas, which a pattern may hold.
        allowed_origins=frozenset(map(parse_origin, _listed(allow_origin))),
        token=token and token.strip(),
        admin_token=admin_token and admin_token.strip(),
        tls_cert=tls_cert,
        tls_key=tls_key,
        require_backend=require_backend,
        trace_url=trace_url,
        headers_file=headers_file,
        sweeps_spool=(spool_dir or "").lower() != "false",
        spool_dir=Path(spool_dir).expanduser() if spool_dir else None,
        host_timeout=host_timeout,
    )


def _listed(given: list[str] | None) -> list[str]:
    return [item.strip() for each in given or () for item in each.split(",") if item.strip()]


def _with_settings(command: Callable[[Settings], None]) -> None:
    """Register a command that takes the sidecar's options."""

    @functools.wraps(_settings)
    def run(**options: Any) -> None:
        command(_settings(**options))

    app.command(command.__name__, help=command.__doc__)(run)


@_with_settings
def serve(settings: Settings) -> None:
    """Run the sidecar. The backend comes from the OTEL_EXPORTER_OTLP_* variables."""
    from runtrace_sidecar.cli.serve import serve_until_signalled

    serve_until_signalled(settings)


@_with_settings
def doctor(settings: Settings) -> None:
    """Check the settings, ports, disk and backend that `serve` would use."""
    from runtrace_sidecar.cli.doctor import examine

    raise typer.Exit(0 if examine(settings) else 1)


@app.command()
def demo(
    to: Annotated[
        str | None, typer.Option(metavar="URL", help="Use this sidecar instead of starting one.")
    ] = None,
) -> None:
    """Run a scripted workflow through the plugin, and print its tree and the counters."""
    from runtrace_sidecar.cli.demo import run_demo

    run_demo(to)


@app.command()
def send(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="'-' is standard input.")],
    to: To = DEFAULT_URL,
    service: Annotated[
        str | None, typer.Option(envvar="OTEL_SERVICE_NAME", help="The runs' service.name.")
    ] = None,
) -> None:
    """Send RunTrace JSON or JSON Lines. Exits with 1 if any record is refused."""
    from runtrace_sidecar.cli.send import send_files

    raise typer.Exit(0 if send_files(files, to, service) else 1)


def _filter(help: str) -> Any:
    return typer.Option(metavar="TEXT", help=f"List only runs {help}.")


@app.command()
def inspect(
    run_id: Annotated[
        str | None, typer.Argument(help="A run or trace id. Without it, recent runs are listed.")
    ] = None,
    to: To = DEFAULT_URL,
    as_json: Annotated[bool, typer.Option("--json", help="Print the read API's answer.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep drawing the run until it ends or pauses.")
    ] = False,
    service: Annotated[str | None, _filter("of this service")] = None,
    kind: Annotated[str | None, _filter("of this kind")] = None,
    name: Annotated[str | None, _filter("with this name")] = None,
    status: Annotated[
        str | None, _filter("running, completed, failed, cancelled or paused")
    ] = None,
    delivery: Annotated[str | None, _filter("pending, exported, local or failed")] = None,
    session: Annotated[str | None, _filter("of this session")] = None,
    limit: Annotated[int, typer.Option(help="How many runs to list.")] = 20,
    api: Annotated[
        str | None, typer.Option(metavar="URL", help="Read the run from this Fevex host instead.")
    ] = None,
    events: Annotated[
        bool, typer.Option("--events", help="With --api: follow it until it pauses or ends.")
    ] = False,
    after: Annotated[
        str | None, typer.Option(metavar="EVENT_ID", help="With --events: start after this one.")
    ] = None,
    timeout_ms: Annotated[
        int, typer.Option(min=1, max=2**31, help="With --api: give up after this long.")
    ] = 10_000,
) -> None:
    """Show a run's tree and delivery state, or list recent runs."""
    if (events and not api) or (api and not run_id) or (after and not events):
        raise UserError("--api needs a run id, --events needs --api, and --after needs --events")
    if follow and (api or not run_id):
        raise UserError("--follow needs a run or trace id; with --api, use --events")
    if api and run_id:
        from runtrace_sidecar.cli.fevex import inspect_fevex

        return inspect_fevex(api, run_id, events, after, timeout_ms)
    from runtrace_sidecar.cli.inspect import follow_run, list_runs, show_run

    if run_id:
        return (follow_run if follow else show_run)(to, run_id, as_json)
    filters = {"service": service, "kind": kind, "name": name, "status": status}
    filters |= {"delivery": delivery, "session": session, "limit": str(limit)}
    return list_runs(to, {key: value for key, value in filters.items() if value}, as_json)


@app.command()
def retry(
    to: To = DEFAULT_URL,
    everything: Annotated[
        bool, typer.Option("--all", help="Also runs taken in part, and those of embedded mode.")
    ] = False,
) -> None:
    """Queue the failed exports again."""
    from runtrace_sidecar.cli.client import Client

    answer = Client(to).call("POST", "/v1/retry", params={"all": str(everything).lower()})
    print(f"{answer['retried']} run(s) queued again")
