import asyncio
import inspect
import json

import pytest

from tests.support.otlp import named, outline


def test_each_call_is_a_run_or_a_span_and_decorating_is_none(stack):
    plugin = stack.plugin

    @plugin.tool
    def search(query: str) -> str:
        """Finds."""
        return {"a": "found"}[query]

    @plugin.step("research")
    async def research(query):
        return search(query)

    @plugin.run("desk", kind="workflow", tags={"plan": "gold"})
    def desk(query):
        return asyncio.run(research(query))

    assert plugin.stats().open_runs == 0
    assert (search.__doc__, list(inspect.signature(search).parameters)) == ("Finds.", ["query"])
    assert inspect.iscoroutinefunction(research)
    assert desk("a") == "found"
    with pytest.raises(KeyError):
        desk("b")
    search("a")
    spans = stack.spans()
    tree = ["invoke_workflow desk", "  step research", "    execute_tool search"]
    failed = [f"{line} [failed KeyError]" for line in tree]
    assert outline(spans) == [*tree, *failed, "invoke_workflow search", "  execute_tool search"]
    assert sum(span.attributes.get("runtrace.tag.plan") == "gold" for span in spans) == 6


def test_a_generator_encloses_its_own_work_and_gets_what_is_sent_and_thrown(stack):
    plugin = stack.plugin

    @plugin.run
    def echo():
        plugin.run("own").end()
        try:
            yield (yield)
        except KeyError:
            plugin.run("handling").end()
            yield "caught"

    generator = echo()
    next(generator)
    plugin.run("consumer").end()
    assert (generator.send("hi"), generator.throw(KeyError())) == ("hi", "caught")
    generator.close()
    expected = ["echo [cancelled]", "  own", "  handling", "consumer"]
    assert [line.replace("invoke_agent ", "") for line in outline(stack.spans())] == expected


def test_an_async_generator_too(stack):
    plugin, cleaned = stack.plugin, []

    @plugin.run("a")
    @plugin.tool("t")
    async def echo():
        try:
            yield (yield)
        except KeyError:
            await asyncio.sleep(0)
            yield plugin.current().kind
        finally:
            cleaned.append(True)

    async def main():
        generator = echo()
        await anext(generator)
        assert plugin.current() is None
        assert (await generator.asend("hi"), await generator.athrow(KeyError())) == ("hi", "tool")
        await generator.aclose()
        assert cleaned
        assert [each async for each in echo()] == [None, None]

    asyncio.run(main())
    tree = ["invoke_agent a", "  execute_tool t"]
    assert outline(stack.spans()) == [*(f"{line} [cancelled]" for line in tree), *tree]


def test_a_decorated_run_cannot_have_one_fixed_place(stack):
    with pytest.raises(TypeError, match="run_id"):
        stack.plugin.run("a", run_id="once")(print)
    assert stack.spans() == []


def test_arguments_and_results_are_content(new_sidecar, backend, new_plugin):
    plugin = new_plugin(new_sidecar("--content", "all", backend=backend).grpc, content=True)

    class Desk:
        @plugin.run("a")
        @plugin.tool()
        def add(self, x, y=1):
            return x + y

    Desk().add(2, y=3)
    assert plugin.flush()
    spans = backend.spans(2)
    tool, run = (named(spans, name).attributes for name in ("execute_tool add", "invoke_agent a"))
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"x": 2, "y": 3}
    assert (tool["gen_ai.tool.call.result"], run["output.value"]) == ("5", "5")
