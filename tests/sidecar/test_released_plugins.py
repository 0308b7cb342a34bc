"""The first release, from this repository's history, beside today's sidecar."""

import sys

from tests.support.otlp import outline
from tests.support.programs import javascript, program
from tests.support.runs import FEVEX_FILES, ROOT, recorded
from tests.support.sidecar import run, runtrace

PYTHON_HOST = """
import runtrace
assert "released" in runtrace.__file__
with runtrace.Plugin() as plugin:
    with plugin.run("flow", kind="workflow") as flow, flow.step("s"), plugin.run("agent") as agent:
        slow = agent.model("m")
        with agent.tool("t", call_id="c", attempt=1) as tool:
            tool.cost(2)
    slow.usage(input_tokens=7)
    slow.end()
    assert plugin.flush()
"""


def test_its_python_plugin(released, stack, run_script):
    assert run_script(PYTHON_HOST, stack.env | released.env).stderr == ""
    assert outline(stack.spans())[:4] == [
        "invoke_workflow flow",
        "  step s",
        "    invoke_agent agent",
        "      chat m [cancelled outlived_run]",
    ]
    metrics = stack.sidecar.metrics()
    names = ("model_calls", "tokens", "cost")
    assert [metrics(f"{name}_total", service=stack.service) for name in names] == [1, 7, 2]


def test_its_typescript_plugin(released, stack):
    folder = released.folder / "js"
    run([program("node"), ROOT / "js/node_modules/.bin/tsc"], cwd=folder, check=True)
    host = f"""
        import {{ readFileSync }} from 'node:fs';
        import {{ createSidecarExporter }} from './dist/fevex.js';
        const exporter = createSidecarExporter();
        exporter.export({{ ...JSON.parse(readFileSync(0, 'utf8')), runId: '{stack.service}' }});
        console.log(await exporter.flush());
    """
    (folder / "host.js").write_text(host)
    recording = (ROOT / "tests/recordings/fevex/agent-tools.jsonl").read_text()
    assert run([javascript(), "host.js"], stack.env, cwd=folder, input=recording).stdout == "true\n"
    assert len(stack.spans()) == 1 + len(recorded("agent-tools")[0]["spans"])


def test_the_recordings_give_the_spans_that_they_gave(released, new_sidecar, new_backend):
    def exported(command=None, env=None):
        backend = new_backend()
        sidecar = new_sidecar("--content", "all", backend=backend, env=env, start=False)
        sidecar.command = command or sidecar.command
        assert runtrace("send", *FEVEX_FILES, "--to", sidecar.start().url).returncode == 0
        assert sidecar.terminate() == 0
        spans = [span.raw for span in backend.spans()]
        for span in spans:
            # Only now does an error's text fill the status, and a memory span have an operation.
            if span.status.message:
                span.status.ClearField("message")
            pairs = {pair.key: pair for pair in span.attributes}
            if "runtrace.memory.operation" in pairs and "gen_ai.operation.name" in pairs:
                span.attributes.remove(pairs["gen_ai.operation.name"])
            span.attributes.sort(key=lambda pair: pair.key)
        return {span.span_id: span for span in spans}

    then = exported([sys.executable, "-m", "runtrace"], released.env)
    assert len(then) > len(recorded())
    assert exported() == then
