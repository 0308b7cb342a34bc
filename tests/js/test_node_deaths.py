"""Hosts that end with no flush and no shutdown."""

import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.hosts import run_names
from tests.support.waiting import free_port, until, web

WORK = """
const plugin = createPlugin();
plugin.export(aRun({ agentName: input.name }));
if (input.isUp) await until(() => plugin.stats().exported);
for (let n = 1; n < 600; n++) plugin.export(aRun({ agentName: input.name }));
"""
DEATHS = {
    "exit": ("process.exit(3)", 3),
    "sigterm": ("process.kill(process.pid, 'SIGTERM'); for (;;);", -signal.SIGTERM),
    "sigkill": ("die()", -signal.SIGKILL),
    "uncaught": ("throw new Error('boom')", 1),
    "end": ("", 0),
}
CLUSTER = """
import cluster from 'node:cluster';
import { Worker, isMainThread, parentPort } from 'node:worker_threads';
const work = (agentName) => {
  const plugin = createPlugin();
  for (let n = 0; n < 600; n++) plugin.export(aRun({ agentName }));
};
if (!isMainThread) {
  work('thread');
  parentPort.postMessage('done');
  for (;;);
} else if (cluster.isWorker) {
  work('cluster');
  die();
} else {
  const inThread = async (thread) => (await once(thread, 'message'), thread.terminate());
  await Promise.all([
    ...[1, 2].map(() => once(cluster.fork(), 'exit')),
    ...[1, 2].map(() => inThread(new Worker(new URL(import.meta.url)))),
  ]);
}
"""
SERVER = """
import { createServer } from 'node:http';
const plugin = createPlugin();
const stopping = once(process, 'SIGTERM');
let requests = 0;
const server = createServer(async (request, response) => {
  if (++requests === 20) say('busy');
  await stopping;
  plugin.export(aRun({ agentName: 'drained' }));
  response.setHeader('connection', 'close').end();
}).listen(input, '127.0.0.1', () => say('listening'));
await stopping;
server.close(() => process.exit());
"""


def drain_a_server(start_node, url):
    server = start_node(SERVER, url, port := free_port())
    server.hear()
    with ThreadPoolExecutor(20) as clients:
        answers = clients.map(web.get, [f"http://127.0.0.1:{port}"] * 20)
        server.hear()
        server.terminate()
        assert {answer.status_code for answer in answers} == {200}
    server.end()


@pytest.mark.parametrize("state", ["up", "away"])
def test_every_run_that_had_ended_arrives_once(state, root, start_node, new_sidecar, backend):
    sidecar = new_sidecar(backend=backend, start=state == "up")
    hosts = {
        name: start_node(WORK + death, sidecar.url, {"name": name, "isUp": state == "up"})
        for name, (death, _) in DEATHS.items()
    }
    cluster = start_node(CLUSTER, sidecar.url)
    drain_a_server(start_node, sidecar.url)
    logs = {name: host.end(DEATHS[name][1]) for name, host in hosts.items()}
    cluster.end()
    assert "dropped" not in str(logs)
    if state == "away":
        assert "600 run(s) wait in the spool" in logs["exit"]
        assert "600 run(s) wait in the spool" in logs["end"]
        sidecar.start()

    until(lambda: not list(root.glob("*/*.jsonl")))
    assert sidecar.drained().losses() == {}
    others = {"thread": 1200, "cluster": 1200, "drained": 20}
    assert run_names(backend.spans()) == Counter(dict.fromkeys(DEATHS, 600) | others)


def test_losses_that_the_sidecar_has_not_heard_of_survive(root, start_node, new_sidecar):
    sidecar = new_sidecar(start=False)
    source = """
        const exporter = createSidecarExporter({ maxQueued: 2 });
        exporter.watch({ getObservabilityStats: () => ({ exported: 0, failed: 4, dropped: 4 }) });
        for (let n = 0; n < 14; n++) exporter.export(aRun({ spans: [] }));
        die();
    """
    start_node(source, sidecar.url).end(-signal.SIGKILL)
    [report] = [text for file in root.glob("*/*.jsonl") if "losses" in (text := file.read_text())]
    assert json.loads(report).keys() == {"service", "report"}
    sidecar.start()
    until(lambda: not list(root.glob("*/*.jsonl")))
    assert sidecar.metrics()("traces_received_total") == 2
    assert sidecar.metrics().losses() == {
        ("dropped", "plugin", "queue_full"): 12,
        ("dropped", "runtime", "queue_full"): 4,
    }


def test_runs_around_a_shutdown_are_queued_and_not_dropped(root, start_node, new_sidecar):
    sidecar = new_sidecar(start=False)
    source = """
        const plugin = createPlugin();
        plugin.export(aRun());
        const isDelivered = await plugin.shutdown({ timeoutMs: 0 });
        plugin.export(aRun());
        say([isDelivered, counts(plugin), process.listenerCount('SIGTERM')]);
    """
    host = start_node(source, sidecar.url)
    assert host.hear() == [False, [0, 0, 0, 2], 0]
    host.end()
    sidecar.start()
    until(lambda: sidecar.metrics()("traces_received_total") == 2)
