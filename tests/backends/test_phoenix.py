from collections import Counter

import pytest

from tests.adapters.rigs import new_rig
from tests.adapters.rigs.script import ANSWER, prompt
from tests.support.model_server import ModelServer
from tests.support.programs import Server, program
from tests.support.runs import CANARY
from tests.support.sidecar import runtrace
from tests.support.waiting import free_port, until, web

pytestmark = pytest.mark.backends


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    port, tmp_path = free_port(), tmp_path_factory.mktemp("phoenix")
    url = f"http://127.0.0.1:{port}"
    settings = {
        "HOST": "127.0.0.1",
        "PORT": port,
        "GRPC_PORT": free_port(),
        "WORKING_DIR": tmp_path / "phoenix",
        "TELEMETRY_ENABLED": "false",
        "ALLOW_EXTERNAL_RESOURCES": "false",
        "DISABLE_AGENT_ASSISTANT": "true",
        "ENABLE_MCP_SERVER": "false",
        "ALLOWED_SANDBOX_PROVIDERS": "NONE",
    }
    env = {f"PHOENIX_{name}": str(value) for name, value in settings.items()}
    with Server(tmp_path / "phoenix", [program("phoenix"), "serve"], f"{url}/healthz", env):
        yield url


def test_phoenix_shows_the_demo_with_the_right_kinds_and_tokens(new_sidecar, url):
    sidecar = new_sidecar(env={"OTEL_EXPORTER_OTLP_ENDPOINT": url})
    assert runtrace("demo", "--to", sidecar.url).returncode == 0
    stored = f"{url}/v1/projects/default/spans"
    spans = until(lambda: len(found := web.get(stored).json().get("data", ())) == 22 and found)
    [root] = [span["context"]["span_id"] for span in spans if not span["parent_id"]]
    fields = "name cumulativeTokenCountPrompt cumulativeTokenCountCompletion"
    query = f'{{ getSpanByOtelId(spanId: "{root}") {{ {fields} }} }}'
    answer = web.post(f"{url}/graphql", json={"query": query}).json()
    kinds = Counter(span["span_kind"] for span in spans)
    assert kinds == {"CHAIN": 4, "AGENT": 5, "LLM": 8, "TOOL": 5}
    totals = list(answer["data"]["getSpanByOtelId"].values())
    assert totals == ["invoke_workflow refunds", 11_500, 745]


@pytest.mark.parametrize(
    "setup", ["langgraph+anthropic", "openai_agents+responses", "pydantic_ai+chat", "strands+chat"]
)
def test_phoenix_draws_an_adapters_conversation(new_sidecar, new_plugin, url, setup):
    project = setup.partition("+")[0]
    env = {"OTEL_RESOURCE_ATTRIBUTES": f"openinference.project.name={project}"}
    sidecar = new_sidecar("--content", "all", env=env | {"OTEL_EXPORTER_OTLP_ENDPOINT": url})
    plugin, server, asked = new_plugin(sidecar.grpc, content=True), ModelServer(), prompt("lookup")
    handle = (rig := new_rig(setup, server)).attach(plugin)
    rig.run(asked)
    with pytest.raises(Exception, match=CANARY):
        rig.run(prompt(error="down"))
    handle.detach(), server.stop()
    assert plugin.flush()

    def stored():
        answer = web.get(f"{url}/v1/projects/{project}/spans")
        return answer.is_success and len(found := answer.json()["data"]) == 6 and found

    spans = sorted(until(stored), key=lambda span: span["start_time"])
    agent, first, tool, second, *_ = (span["attributes"] for span in spans)
    assert [span["span_kind"] for span in spans] == ["AGENT", "LLM", "TOOL", "LLM", "AGENT", "LLM"]
    assert (agent["input.value"], agent["output.value"].strip()) == (asked, ANSWER)
    call = "llm.output_messages.0.message.tool_calls.0.tool_call.function"
    assert first[f"{call}.name"] == "lookup"
    roles = [second[f"llm.input_messages.{n}.message.role"] for n in range(3)]
    assert roles == ["user", "assistant", "tool"]
    assert second["llm.input_messages.0.message.content"] == asked
    assert second["llm.output_messages.0.message.content"] == ANSWER
    assert CANARY in tool["output.value"]
    assert CANARY in spans[-1]["status_message"]
