"""`runtrace inspect`, against a sidecar."""

import json

from runtrace_sidecar.cli import drawing
from runtrace_sidecar.cli.client import Client, path_segment


def show_run(url: str, run_id: str, as_json: bool) -> None:
    tree = Client(url).call("GET", f"/v1/runs/{path_segment(run_id)}")
    if as_json:
        print(json.dumps(tree))
    else:
        drawing.show(drawing.tree_lines(tree))


def list_runs(url: str, query: dict[str, str], as_json: bool) -> None:
    page = Client(url).call("GET", "/v1/runs", params=query)
    if as_json:
        print(json.dumps(page))
    elif page["runs"]:
        drawing.show(drawing.run_lines(page["runs"]))
    else:
        print("No runs match.")
