"""Meets one fault with our plugin or with the SDK, both on their default settings.

Usage: fault_host.py ours|sdk ENDPOINT CASE
"""

import ctypes
import multiprocessing
import os
import random
import signal
import socket
import statistics
import sys
import threading
import time
import urllib.request

tracer, endpoint, case = sys.argv[1:]

if tracer == "ours":
    from runtrace import Plugin

    plugin = Plugin(endpoint)
    flush, block = plugin.flush, plugin.run

    def emit(name="span", **attributes):
        with plugin.run(name) as run:
            run.set(**attributes)

else:
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    spans = provider.get_tracer("faults")
    block = spans.start_as_current_span

    def flush(seconds):
        return provider.force_flush(seconds * 1000)

    def emit(name="span", **attributes):
        spans.start_span(name, attributes=attributes).end()


def emit_many(count):
    for _ in range(count):
        emit()


def serve_until_sigterm(requests):
    import asyncio

    import uvicorn

    in_flight, listener = [], socket.create_server(("127.0.0.1", 0))

    async def app(scope, receive, send):
        with block("request"):
            in_flight.append(scope)
            if len(in_flight) == requests:
                signal.raise_signal(signal.SIGTERM)
            while not server.should_exit:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    def ask():
        urllib.request.urlopen(f"http://127.0.0.1:{listener.getsockname()[1]}").read()

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error"))
    for _ in range(requests):
        threading.Thread(target=ask, daemon=True).start()
    server.run([listener])


def run_celery_tasks(count):
    import celery

    app = celery.Celery(broker="memory://")
    app.conf.update(worker_prefetch_multiplier=0, worker_max_tasks_per_child=1)
    done, worker = multiprocessing.Value("i"), os.getpid()

    @app.task(name="task")
    def task():
        emit()
        with done.get_lock():
            done.value += 1
            if done.value == count:
                os.kill(worker, signal.SIGTERM)

    for _ in range(count):
        task.delay()
    app.worker_main(["--quiet", "worker", "--concurrency=2", "--without-mingle"])


def swallowed_timeouts(count):
    fired, swallowed = [], 0

    def time_out(*_):
        fired.append(True)
        raise TimeoutError

    signal.signal(signal.SIGALRM, time_out)
    for _ in range(count):
        try:
            fired.clear()
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.001))
            while not fired:
                with block("run"):
                    emit(step=1)
            swallowed += 1
        except TimeoutError:
            pass
    return swallowed


def spin():
    while True:
        pass


def milliseconds_to_emit():
    time.sleep(0.002)
    started = time.perf_counter()
    emit()
    return (time.perf_counter() - started) * 1000


match case:
    case "burst":
        emit_many(50_000)
    case "steady":
        for _ in range(250):
            emit_many(50)
            time.sleep(0.1)
    case "flush":
        emit_many(100)
        started = time.monotonic()
        print(f"returns {flush(1)} after {time.monotonic() - started:.2f} s", flush=True)
        os._exit(0)
    case "plain":
        emit_many(100)
        print(time.time(), flush=True)
    case "SIGTERM" | "SIGKILL":
        emit_many(300)
        signal.raise_signal(getattr(signal, case))
    case "_exit":
        emit_many(300)
        os._exit(0)
    case "crash":
        emit_many(300)
        ctypes.string_at(0)
    case "uvicorn":
        serve_until_sigterm(60)
    case "celery":
        run_celery_tasks(10)
    case "stuck":
        with block("run"):
            emit_many(10)
            with block("stuck"):
                time.sleep(10)
                signal.raise_signal(signal.SIGKILL)
    case "timeouts":
        print(f"{swallowed_timeouts(500)} of 500 swallowed")
    case "busy":
        threading.Thread(target=spin, daemon=True).start()
        taken = [milliseconds_to_emit() for _ in range(200)]
        median, mean = statistics.median(taken), statistics.mean(taken)
        print(f"median {median:.2f} ms, mean {mean:.2f} ms, at most {max(taken):.0f} ms")
    case "attribute":
        emit_many(99)
        emit(big="x" * 5_000_000)
    case "surrogate":
        emit_many(99)
        emit("\ud800")
    case "fork":
        emit_many(50)
        child = multiprocessing.get_context("fork").Process(target=emit_many, args=[50])
        child.start()
        child.join()
