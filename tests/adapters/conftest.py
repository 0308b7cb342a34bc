import pytest

from runtrace import Run, Span
from tests.support.model_server import ModelServer

CHANGES = ["usage", "cost", "set", "annotate", "content", "pause", "fail", "first_chunk", "link"]
CHANGES += ["update", "move", "facts"]


@pytest.fixture(autouse=True)
def _ended_spans_stay_as_they_are(monkeypatch):
    """An ended span may have left the host already."""
    late = []

    def watched(method):
        def change(span, /, *arguments, **options):
            if span.ended:
                late.append(f"{method.__name__} on an ended {span.kind}")
            return method(span, *arguments, **options)

        return change

    for name in CHANGES:
        owner = Span if hasattr(Span, name) else Run
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    yield
    assert late == []


@pytest.fixture
def server():
    yield (server := ModelServer())
    server.stop()


@pytest.fixture
def attached(stack):
    handles = []
    yield lambda module, *more: handles.append(module.attach(stack.plugin, *more)) or handles[-1]
    for handle in handles:
        handle.detach()
