"""`runtrace inspect`, against a sidecar."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from runtrace_sidecar.cli import drawing
from runtrace_sidecar.cli.client import Client, NotFound, Unanswered, path_segment
from runtrace_sidecar.cli.drawing import Json

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 10


def show_run(url: str, run_id: str, as_json: bool) -> None:
    _print(Client(url).call("GET", f"/v1/runs/{path_segment(run_id)}"), as_json)


def _print(tree: Json, as_json: bool) -> None:
    if as_json:
        print(json.dumps(tree), flush=True)
    else:
        drawing.show(drawing.tree_lines(tree))


def follow_run(url: str, run_id: str, as_json: bool) -> None:
    """A terminal is drawn over. Anything else gets the tree again whenever it has changed."""
    trees = _until_ended(Client(url), run_id)
    with suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not as_json:
            return drawing.show_live(map(drawing.tree_lines, trees))
        shown = None
        for tree in trees:
            state = [(row["spanId"], row.get("facts")) for row in tree["spans"]]
            if state != shown:
                _print(tree, as_json)
                shown = state


def _until_ended(client: Client, run_id: str) -> Iterator[Json]:
    """Waits a while for a run that has not shown yet, or for a sidecar that is restarting."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    passing: tuple[type[Exception], ...] = (NotFound,)
    while True:
        try:
            tree = client.call("GET", f"/v1/runs/{path_segment(run_id)}")
        except passing:
            if time.monotonic() > deadline:
                raise
        else:
            yield tree
            if tree["run"]["status"] != "running":
                return
            deadline, passing = time.monotonic() + _PATIENCE_SECONDS, (NotFound, Unanswered)
        time.sleep(_POLL_SECONDS)


def list_runs(url: str, query: dict[str, str], as_json: bool) -> None:
    page = Client(url).call("GET", "/v1/runs", params=query)
    if as_json:
        print(json.dumps(page))
    elif page["runs"]:
        drawing.show(drawing.run_lines(page["runs"]))
    else:
        print("No runs match.")
