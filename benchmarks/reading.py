"""The read API and the page on a large journal, and how cost grows with the size of a request."""

import json
import threading
from dataclasses import replace
from statistics import quantiles

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.operations import MIB, milliseconds
from benchmarks.report import figure, heading, row, spread
from benchmarks.rig import running_sidecar
from benchmarks.workloads import WORKLOADS, generate
from tests.support.programs import chromium
from tests.support.sidecar import peak_memory
from tests.support.waiting import web

SCROLL = """async () => {
  const view = document.getElementById('waterfall');
  const frames = [];
  for (let last = await new Promise(requestAnimationFrame); frames.length < 300; ) {
    view.scrollTop += 400;
    const now = await new Promise(requestAnimationFrame);
    frames.push(now - last);
    last = now;
  }
  return frames;
}"""


def runs_of(spans_per_run, runs, seed):
    workload = replace(WORKLOADS[0], spans_per_run=spans_per_run, total_spans=spans_per_run * runs)
    return generate(workload, seed, fevex=True)


def reading(sidecar):
    for seed in range(100):
        sidecar.send(runs := runs_of(10, 1000, seed))
    sidecar.send(large := runs_of(5000, 1, 100))
    paths = {
        "The newest 50 runs": "/v1/runs",
        "A filter that matches nothing": "/v1/runs?session=none&status=completed",
        "A search by id": f"/v1/runs?id={runs[0]['runId']}",
        "A tree of 10 spans": f"/v1/runs/{runs[0]['runId']}",
        "A tree of 5,000 spans": f"/v1/runs/{large[0]['runId']}",
    }
    heading("With 100,000 runs in the journal", "What", "Milliseconds", "Target")
    for what, path in paths.items():
        taken = milliseconds(lambda path=path: web.get(sidecar.url + path).raise_for_status())
        row(what, spread(taken), "under 100")

    bodies = iter([json.dumps(runs_of(10, 10, seed)) for seed in range(200, 600)])
    row("Posting 10 runs", spread(milliseconds(lambda: sidecar.send(next(bodies)), 200)), "")
    stop = threading.Event()

    def keep_reading():
        while not stop.is_set():
            for path in paths.values():
                web.get(sidecar.url + path)

    (reader := threading.Thread(target=keep_reading)).start()
    taken = milliseconds(lambda: sidecar.send(next(bodies)), 200)
    stop.set()
    reader.join()
    row("The same, while all the above are read without a pause", spread(taken), "no stall")

    with sync_playwright() as playwright:
        page = chromium(playwright).new_page()

        def open_tree():
            page.goto(f"{sidecar.url}/?run={large[0]['runId']}")
            page.wait_for_selector(".row")

        row("The page, until the tree of 5,000 shows", spread(milliseconds(open_tree)), "")
        frames = page.evaluate(SCROLL)
        row("A frame while it scrolls, p95", figure(quantiles(frames, n=20)[18]), "16.7 is 60 Hz")


def growth(folder):
    heading("Growth: one JSON request", "Request", "Milliseconds", "Peak MiB above idle")
    for spans, runs in ((10, 500), (10, 5000), (5000, 1), (50_000, 1)):
        with running_sidecar(folder / f"{spans}-{runs}", None) as sidecar:
            idle = psutil.Process(sidecar.process.pid).memory_info().rss
            bodies = iter(
                [json.dumps(runs_of(spans, runs, seed), separators=(",", ":")) for seed in range(3)]
            )
            taken = milliseconds(
                lambda bodies=bodies, sidecar=sidecar: sidecar.send(next(bodies)), 3
            )
            peak = (peak_memory(sidecar.process) - idle) / MIB
            row(f"{runs:,} × {spans:,} spans", spread(taken), f"{peak:.0f}")  # noqa: RUF001


def main(folder):
    with running_sidecar(folder / "reading", None) as sidecar:
        reading(sidecar)
    growth(folder)
