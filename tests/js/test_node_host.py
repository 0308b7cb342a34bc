"""What the plugin asks of its host: waits, timers and sockets."""

import psutil
import pytest

from tests.support.backend import Reply
from tests.support.waiting import until


def test_flush_waits_only_for_what_came_before_it(start_node, stand_in):
    stand_in.behaviour = lambda body: b"later" in body and stand_in.released.wait(30) and None
    source = """
        const plugin = createPlugin();
        plugin.export(aRun());
        const flushed = plugin.flush({ timeoutMs: 20_000 });
        plugin.export(aRun({ agentName: 'later' }));
        say([await flushed, counts(plugin), await plugin.flush({ timeoutMs: 50 })]);
    """
    assert start_node(source, stand_in.url).hear() == [True, [1, 0, 0, 1], False]


@pytest.mark.parametrize(
    "limit", [Reply(429), Reply(503), Reply(413, retry_after=1)], ids=lambda each: each.status
)
def test_a_rate_limit_is_not_taken_for_too_large(limit, start_node, stand_in):
    replies = [limit] * 3
    stand_in.behaviour = lambda body: replies and replies.pop()
    source = """
        const plugin = createPlugin();
        for (const runId of 'ab') plugin.export(aRun({ runId }));
        say([await plugin.flush({ timeoutMs: 20_000 }), counts(plugin)]);
    """
    assert start_node(source, stand_in.url).hear() == [True, [2, 0, 0, 0]]
    assert [body.count(b"\n") for body in stand_in.bodies if body] == [2] * 4


def test_a_plugin_for_each_request_shares_one_heartbeat_and_its_sockets(start_node, stack):
    stack.plugin.shutdown()
    source = """
        for (let n = 0; n < 300; n++) {
          const plugin = n % 2 ? createPlugin() : createSidecarExporter();
          plugin.export(aRun());
          if (!(await plugin.flush()) || plugin.stats().exported !== 1) throw new Error();
        }
        say('done');
        await told();
    """
    host = start_node(source, stack.sidecar.url, env={"OTEL_SERVICE_NAME": stack.service})
    host.hear()
    assert len(psutil.Process(host.pid).net_connections("tcp")) <= 2
    assert stack.sidecar.metrics()("plugin_instances", service=stack.service) <= 1
    host.tell()
    assert host.end() == ""
    assert stack.sidecar.metrics()("runs_total", service=stack.service) == 300


def test_plugins_that_nobody_holds_stop_by_themselves(start_node, stand_in):
    source = """
        const use = (n) => {
          const exporter = createSidecarExporter({ service: `tenant-${n}` });
          exporter.watch({ exporter });
          exporter.export(aRun());
        };
        for (let n = 0; n < 20; n++) use(n);
        setInterval(() => (globalThis.Bun ? Bun.gc(true) : gc()), 50);
    """
    host = start_node(source, stand_in.url, env={"NODE_OPTIONS": "--expose-gc"})
    until(lambda: sum(report.get("closing", False) for report in stand_in.reports) == 20)
    assert b"".join(stand_in.bodies).count(b"\n") == 20
    until(lambda: len(psutil.Process(host.pid).net_connections("tcp")) <= 4)


def test_many_plugins_wait_together_at_exit(start_node, stand_in):
    stand_in.behaviour = lambda body: stand_in.released.wait(60) and None
    source = "for (let n = 0; n < 40; n++) createPlugin({ service: `s${n}` }).export(aRun());"
    # One after another, they would take longer than `end` waits.
    assert start_node(source, stand_in.url).end().count("1 run(s) wait in the spool") == 40
