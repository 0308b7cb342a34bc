import sys

import pytest

from tests.support.otlp import named
from tests.support.runs import ROOT
from tests.support.sidecar import complaints, run


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_an_example_runs_with_no_key_and_gives_one_tree(example, stack):
    result = run([sys.executable, example], stack.env)
    assert (result.returncode, complaints(result)) == (0, "")
    stack.sidecar.drained()
    spans = [span for span in stack.backend.spans() if span.service == "example"]
    assert {span.trace for span in spans} == {named(spans, "execute_tool get_weather").trace}
