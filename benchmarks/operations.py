"""What an operator meets: memory, idle cost, latency, throughput, and the time of each command."""

import json
import sys
import time
from dataclasses import replace
from statistics import quantiles

from benchmarks.report import figure, heading, row, spread
from benchmarks.rig import cpu_seconds, running_sidecar
from benchmarks.workloads import WORKLOADS, generate
from runtrace import Plugin
from tests.support.backend import Backend, Reply
from tests.support.sidecar import Sidecar, peak_memory, run, runtrace
from tests.support.waiting import until, web

MIB = 2**20


def milliseconds(action, times=7):
    taken = []
    for _ in range(times):
        started = time.perf_counter()
        action()
        taken.append((time.perf_counter() - started) * 1000)
    return taken


def ten_spans(plugin, number):
    with plugin.run(f"agent-{number % 5}", session=str(number)) as agent:
        for step in range(9):
            if step % 2:
                agent.tool("search", call_id=f"call_{number}_{step}").end()
            else:
                with agent.model("gpt-5", provider="openai") as call:
                    call.usage(input_tokens=number % 30_000, output_tokens=step)


def counting_backend():
    backend = Backend("grpc")
    backend.count = 0

    def count(body):
        backend.count += body.count(b"runtrace.status")
        backend.last_at = time.perf_counter()
        return Reply()

    backend.behaviour = count
    return backend


def hold(sidecar, backend, spans_per_second, seconds):
    """The rate reached, and whether the whole path kept up with it."""
    backend.count, made, started = 0, 0, time.monotonic()
    with Plugin(sidecar.grpc, "bench") as plugin:
        while (elapsed := time.monotonic() - started) < seconds:
            time.sleep(max(0, 10 * made / spans_per_second - elapsed))
            for _ in range(100):
                ten_spans(plugin, made := made + 1)
        kept_up = 10 * made - backend.count < 10 * made / seconds  # Under a second behind.
        kept_up &= plugin.flush(60)
    sidecar.drained(120)
    return 10 * made / seconds, kept_up and backend.count == 10 * made


def at_a_trickle(sidecar, backend):
    before = cpu_seconds(sidecar.process)
    time.sleep(20)
    row(
        "Sidecar's idle CPU",
        f"{(cpu_seconds(sidecar.process) - before) / 20:.3%} of a core",
        "under 0.05%",
    )
    with Plugin(sidecar.grpc, "bench") as plugin:
        acknowledged, delivered = [], []
        for number in range(7):
            expected = backend.count + 10
            ten_spans(plugin, number)
            ended = time.perf_counter()
            while plugin.stats().exported <= number:
                time.sleep(0.001)
            acknowledged.append((time.perf_counter() - ended) * 1000)
            until(lambda expected=expected: backend.count == expected)
            delivered.append((backend.last_at - ended) * 1000)
        row("From a run's end to the sidecar's disk", f"{spread(acknowledged)} ms", "under 2,500")
        row("From a run's end to the backend", f"{spread(delivered)} ms", "under 2,500")

        def one_span():
            with agent.tool("search", call_id="call"):
                pass

        spans, ends = [], []
        for _ in range(20_000):
            agent = plugin.run("agent")
            spans += milliseconds(one_span, 9)
            ends += milliseconds(agent.end, 1)
        for what, taken in (("a span, start to end", spans), ("ending a 10-span run", ends)):
            row(
                f"Host's p99 time in {what}", f"{figure(quantiles(taken, n=100)[98] * 1000)} µs", ""
            )
    sidecar.drained()


def under_flood(sidecar, backend):
    rate, _ = hold(sidecar, backend, 1e9, 5)
    # From what the host alone can make, down to what the whole path holds.
    while (
        not hold(sidecar, backend, rate, 8)[1] or not (held := hold(sidecar, backend, rate, 60))[1]
    ):
        rate *= 0.85
    row("Highest rate held for a minute, nothing lost", f"{held[0]:,.0f} spans/s", "")
    row(
        "Sidecar's peak memory under flood",
        f"{peak_memory(sidecar.process) / MIB:.0f} MiB",
        "under 100",
    )


def with_a_full_backlog(folder):
    backend = counting_backend()
    with running_sidecar(folder, backend) as sidecar, Plugin(sidecar.grpc, "bench") as plugin:
        made = 0
        while plugin.flush(10):
            for _ in range(20_000):
                ten_spans(plugin, made := made + 1)
        metrics = sidecar.metrics()
        spans = 10 * metrics("traces_pending")
        assert metrics("traces_deferred_total")
        backend.start()
        until(lambda: backend.count == 10 * made, 600)
        row("Backlog that fills the default 1 GiB", f"{spans:,.0f} spans", "")
        row(
            "Bytes on disk per span, from the Python plugin",
            f"{metrics('journal_bytes') / spans:.0f}",
            "",
        )
        peak = peak_memory(sidecar.process) / MIB
        row("Sidecar's peak memory, filling and draining it", f"{peak:.0f} MiB", "under 100")
        sidecar.terminate()
        row("Start-up on that journal", f"{figure(milliseconds(sidecar.start, 1)[0])} ms", "")
    backend.stop()


def to_a_far_backend(folder):
    """A backlog drains to a backend that takes 300 ms over each request."""
    backend, spans = counting_backend(), 1_000_000
    count = backend.behaviour
    backend.behaviour = lambda body: time.sleep(0.3) or count(body)
    with running_sidecar(folder, backend) as sidecar:
        with Plugin(sidecar.grpc, "bench") as plugin:
            for number in range(spans // 10):
                ten_spans(plugin, number)
                assert number % 10_000 or plugin.flush(60)
            assert plugin.flush(60)
        sidecar.terminate()
        backend.start()
        sidecar.start()
        started = time.perf_counter()
        until(lambda: backend.count == spans, 120)
        rate = spans / (time.perf_counter() - started)
        row("A backlog to a backend 300 ms away", f"{rate:,.0f} spans/s", "100,000")
        peak = peak_memory(sidecar.process) / MIB
        row("Sidecar's peak memory meanwhile", f"{peak:.0f} MiB", "")
    backend.stop()


def commands(folder):
    def timed(what, action):
        row(what, f"{spread(milliseconds(action))} ms", "")

    for statement in ("pass", "import runtrace", "import runtrace; runtrace.Plugin()"):
        timed(
            f"`python -c '{statement}'`",
            lambda s=statement: run([sys.executable, "-c", s], check=True),
        )
    sidecar = Sidecar(folder)
    timed("`runtrace serve`, until it listens", lambda: (sidecar.kill(), sidecar.start()))
    runs = generate(replace(WORKLOADS[0], total_spans=100_000), 1, fevex=True)
    for name, some in (("one", runs[:1]), ("many", runs)):
        (folder / name).write_text("".join(f"{json.dumps(each)}\n" for each in some))
    for what, *arguments in (
        ("send`, 1 run", "send", folder / "one"),
        ("send`, 10,000 runs", "send", folder / "many"),
        ("inspect`", "inspect"),
        ("inspect RUN_ID`", "inspect", runs[0]["runId"]),
        ("doctor`", "doctor", *sidecar.arguments()),
        ("demo`, of which the script sleeps 230 ms", "demo"),
    ):
        env = {"RUNTRACE_URL": sidecar.url}
        timed(f"`runtrace {what}", lambda a=arguments, env=env: runtrace(*a, env=env, check=True))
    timed("A scrape, 5 names", lambda: web.get(sidecar.metrics_url))
    sidecar.send(generate(replace(WORKLOADS[2], total_spans=50_000), 2, fevex=True))
    timed("A scrape, 5,000 names", lambda: web.get(sidecar.metrics_url))
    sidecar.terminate()
    per_span = (sidecar.data / "journal.db").stat().st_size / 150_000
    row("Bytes on disk per span, from Fevex", f"{per_span:.0f}", "")
    with running_sidecar(folder / "retry", Backend()) as sidecar:
        timed("`runtrace retry`", lambda: runtrace("retry", "--to", sidecar.url, check=True))


def main(folder):
    heading("In operation", "What", "Result", "Target")
    backend = counting_backend().start()
    with running_sidecar(folder / "flood", backend) as sidecar:
        at_a_trickle(sidecar, backend)
        under_flood(sidecar, backend)
    backend.stop()
    with_a_full_backlog(folder / "backlog")
    to_a_far_backend(folder / "far")
    commands(folder / "commands")
