"""The docs' samples run, their links lead somewhere, and their references equal the product."""

import json
import re
import shlex

import pytest
from typer.main import get_command

from runtrace.contract.refusals import LOSSES
from runtrace_sidecar.cli.commands import app
from tests.support.programs import program
from tests.support.runs import RECORDINGS, ROOT, a_run, a_span, read_lines, recorded
from tests.support.sidecar import complaints, run

PAGES = [ROOT / "README.md", ROOT / "js/README.md", *sorted((ROOT / "docs").glob("*.md"))]


# A sample that only attaches an adapter is followed by a run on that runtime.
RUNS_ON = {
    "runtrace.attach(": """
import pydantic_ai
pydantic_ai.Agent("test").run_sync("Hello")
""",
    "runtrace.plugin.langgraph": """
from langgraph.graph import START, StateGraph
StateGraph(dict).add_node("work", lambda state: state).add_edge(START, "work").compile().invoke({})
""",
    "runtrace.plugin.openai_agents": """
import agents
with agents.trace("flow"), agents.agent_span("agent"):
    pass
""",
    "runtrace.plugin.opentelemetry": """
from opentelemetry import trace
trace.get_tracer("framework").start_span("invoke_agent agent").end()
""",
}
JS_STAND_INS = """
    const config = {};
    const controller = { subscribeEvents: (hear) => (input.events.forEach(hear), () => {}) };
    const createFevex = ({ observability }) => ({
        flushObservability: async () => observability.exporters[0].export(input.run),
    });
"""


def samples(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    found = [sample for page in pages for sample in pattern.findall(page.read_text())]
    assert found
    return found


@pytest.fixture
def assert_delivers(stack, run_script, request):
    """Runs a sample to its natural end, and finds a new run at the backend."""

    def check(language, sample):
        before = len(stack.backend.spans())
        if language == "python":
            sample += "".join(code for module, code in RUNS_ON.items() if module in sample)
            result = run_script(sample, stack.env)
            assert (result.returncode, complaints(result)) == (0, ""), sample
        else:
            given = {"run": a_run(), "events": read_lines(RECORDINGS / "nom/01-success.jsonl")}
            sample = re.sub(r"import .*'@fevex/core';", "", sample)
            request.getfixturevalue("run_module")(JS_STAND_INS + sample, given, stack.env)
        stack.sidecar.drained()
        assert any(span.run_id for span in stack.backend.spans()[before:]), sample

    return check


@pytest.mark.parametrize(
    ("language", "sample"),
    [(language, sample) for language in ("python", "js") for sample in samples(language)],
    ids=lambda value: value if value in ("python", "js") else "",
)
def test_a_sample_runs_and_its_spans_arrive(language, sample, assert_delivers):
    assert_delivers(language, sample)


@pytest.mark.backends  # Slow, since each sample imports its runtime.
@pytest.mark.parametrize(("language", "count"), [("python", 8), ("js", 2)])
def test_the_first_releases_samples_run_unchanged(language, count, released, assert_delivers):
    then = samples(language, sorted(released.folder.rglob("*.md")))
    assert len(then) == count
    for sample in then:
        assert_delivers(language, sample)


def test_the_curl_sample_is_accepted(stack):
    [sample] = [each for each in samples("sh") if each.startswith("curl")]
    _, *arguments = shlex.split(sample.replace("http://127.0.0.1:4328", stack.sidecar.url))
    assert json.loads(run([program("curl"), *arguments]).stdout)["accepted"] == 1
    assert stack.backend.spans(at_least=1)[0].run_id in sample


def test_every_command_line_parses_and_every_flag_is_documented():
    commands, text = get_command(app).commands, "".join(samples("sh"))
    lines = re.findall(r"(?:^| )runtrace (\w.*)", text, re.MULTILINE)
    assert len(lines) > 8
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)
    for target in re.findall(r"(?:`|^)make ([\w-]+)", "".join(p.read_text() for p in PAGES), re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    documented = re.findall(r"`(--[\w-]+)`", (ROOT / "docs/configure.md").read_text())
    assert {option.opts[0] for option in commands["serve"].params} == set(documented)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def series_rows(metrics):
    """The reference's rows, from a scrape in which every series has a sample."""
    for name, meaning, kind in re.findall(
        r"# HELP (runtrace_\w+) (.*)\n# TYPE \w+ (\w+)", metrics.text
    ):
        sample = next(each for each in metrics.samples if each.name in (name, f"{name}_count"))
        labels = ", ".join(f"`{label}`" for label in sample.labels)
        yield f"| `{name}` | {kind} | {labels} | {meaning} |"


def test_the_metrics_reference_equals_a_live_scrape(sidecar):
    usage = {"cacheReadTokens": 1, "reasoningTokens": 1}
    spans = [
        a_span(name="fevex__load_skill"),
        a_span(kind="model"),
        a_span(kind="model", usage=usage),
    ]
    report = {"runtrace-report": '{"instance": "i"}'}
    running = a_run(status="running", part={"number": 1})
    sidecar.send([*recorded(), a_run(code="empty", spans=spans), running], headers=report)
    reference = (ROOT / "docs/metrics.md").read_text()
    assert re.findall(r"^\| `runtrace_.*", reference, re.MULTILINE) == list(
        series_rows(sidecar.metrics())
    )
    assert (
        tuple(re.findall(r"^\| `(\w+)` \| `(\w+)` \| `(\w+)` \|", reference, re.MULTILINE))
        == LOSSES
    )
