"""`runtrace demo`."""

import asyncio
import os
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from runtrace.plugin import Plugin
from runtrace_sidecar.cli import drawing
from runtrace_sidecar.cli.client import Client, path_segment
from runtrace_sidecar.cli.demo_workflow import handle_refund
from runtrace_sidecar.errors import UserError
from runtrace_sidecar.settings import MIN_DISK, Address, Settings

_DELIVERY_SECONDS = 3


def run_demo(url: str | None) -> None:
    if url:
        return _run_and_show(Client(url))
    from runtrace_sidecar.server import Sidecar

    # Its own sidecar is a sealed world: nothing in the environment may redirect or silence it.
    for name in [name for name in os.environ if name.startswith("RUNTRACE_")]:
        del os.environ[name]
    free = Address("127.0.0.1", 0)
    with (
        tempfile.TemporaryDirectory(prefix="runtrace-demo-") as folder,
        Sidecar(
            Settings(free, free, free, Path(folder), 8 * MIN_DISK, sweeps_spool=False), None
        ) as sidecar,
    ):
        _run_and_show(Client(sidecar.url))
        if sys.stdout.isatty() and sys.stdin.isatty():
            print(f"\nThe page is at {sidecar.url}/ until you press Ctrl-C.")
            with suppress(KeyboardInterrupt):
                threading.Event().wait()
    return None


def _run_and_show(client: Client) -> None:
    endpoint = _grpc_endpoint(client)
    token = os.environ.get("RUNTRACE_TOKEN") or os.environ.get("RUNTRACE_ADMIN_TOKEN")
    with Plugin(endpoint, "support-demo", token=token, spool_dir=False) as plugin:
        flow = asyncio.run(handle_refund(plugin))
        if not plugin.flush():
            raise UserError(f"the sidecar's gRPC door at {endpoint} did not take the runs")
    deadline = time.monotonic() + _DELIVERY_SECONDS
    while True:
        tree = client.call("GET", f"/v1/runs/{path_segment(flow.run_id)}")
        if all(run["delivery"] != "pending" for run in tree["runs"]) or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    drawing.show(drawing.tree_lines(tree))
    status = client.call("GET", "/v1/status")
    counters, totals = status["counters"], status["totals"]
    names = ("received", "exported", "pending", "failed", "dropped")
    print("\n" + "  ".join(f"{name} {counters[name]:,}" for name in names))
    print(
        f"input tokens {totals['inputTokens']:,}  output tokens {totals['outputTokens']:,}  "
        f"compactions {totals['compactions']:,}"
    )


def _grpc_endpoint(client: Client) -> str:
    address = Address.parse("--grpc", client.call("GET", "/v1/status")["grpc"])
    if address.port is None:
        return str(address)
    if not address.is_local:
        address = address._replace(host=client.url.host)
    return os.environ.get("RUNTRACE_ENDPOINT") or f"{client.url.scheme}://{address}"
