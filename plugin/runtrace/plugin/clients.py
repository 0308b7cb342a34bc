"""Observes a provider's own client, through OpenTelemetry's official instrumentation of it.

That instrumentation knows each method, stream and wire format, and fills in an "invocation". We
give it invocations that end in our spans. They make no OpenTelemetry span, metric or log and put
nothing in its context, so a host that instruments the same client, before or after, is unaffected.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from opentelemetry.context import Context
from opentelemetry.trace import NoOpTracer
from opentelemetry.util.genai.invocation import EmbeddingInvocation, InferenceInvocation
from opentelemetry.util.genai.stream import AbandonedStreamError
from opentelemetry.util.genai.types import ContentCapturingMode
from wrapt import wrap_function_wrapper

from runtrace.contract.codes import well_known
from runtrace.contract.providers import provider_name
from runtrace.plugin.adapter import Adapter, contained, is_in_observed_call
from runtrace.plugin.reading import messages, openai
from runtrace.plugin.reading.calls import report_parameters, report_usage
from runtrace.plugin.recording import own_block, surroundings
from runtrace.plugin.tracker import Work

# The first costs no tokens. The second goes through `create`, and only one can wrap its stream.
_NOT_WRAPPED = ("Responses.retrieve", "Responses.stream")
Wrapper = Callable[[Any, Any, Any, Any], Any]
_PARAMETERS = "temperature top_p top_k max_tokens seed frequency_penalty presence_penalty".split()  # noqa: SIM905


class _Call(Work):
    """Its span encloses the client's own work, but not the host's while a stream is open."""

    _has_left = False

    def leave(self) -> None:
        if self.span and not self._has_left:
            self._has_left = True
            self.span.leave()


class Client(Adapter):
    """Subclasses name the instrumentation. A call that another adapter records is left to it."""

    instrumentor: ClassVar[type]
    only_embeddings: ClassVar[bool] = False

    def hook_in(self) -> None:
        self.wants_content = any(map(self.recorder.wants, ("model.input", "model.output")))
        if self.instrumentor not in _observers:
            _instrument(self.instrumentor)
            _observers[self.instrumentor] = []
        _observers[self.instrumentor].append(self)

    def hook_out(self) -> None:
        """The wrappers stay, idle: unwrapping could take off the host's instead."""
        _observers[self.instrumentor].remove(self)

    def current_key(self) -> object:
        return None  # Its spans are entered, like a host's own.

    @contained
    def should_record(self) -> bool:
        return not is_in_observed_call()

    @contained
    def start(self, operation: str, provider: str, model: str | None) -> _Call:
        work = _Call(None)
        under = surroundings().span or work.hold(self.recorder.observed_run(operation, "workflow"))
        call = work.own(under.model(model, provider=provider_name(provider)))
        if operation == "embeddings":
            call.set(operation=operation)
        call.__enter__()
        self.tracker.keep(id(call), work)
        return work

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around each method of the client."""
        try:
            yield
        finally:
            self._after_return()

    @contained
    def _after_return(self) -> None:
        if work := self.tracker.get(id(own_block())):
            work.leave()

    @contained
    def finish(self, work: _Call, invocation: "_Ours", error: Any) -> None:
        if not (self.tracker.pop(id(work.span), None) and (call := work.span)):
            return
        try:
            invocation.describe(call)
            if isinstance(error := getattr(error, "exception", None) or error, BaseException):
                abandoned = isinstance(error, AbandonedStreamError)
                call.update(error=GeneratorExit() if abandoned else error)
                openai.read_billed_error(call, error)
            elif error:
                call.fail(well_known(error.type, error.message or "") or error.type)
        finally:
            work.end(call)


_observers: dict[type, list[Client]] = {}


class _Ours:
    """Takes over the ways in which an invocation ends."""

    observer: Client | None = None
    work: _Call | None = None

    def begin(self, observer: Client | None, operation: str, provider: str, model: Any) -> Any:
        self.observer = observer
        self.work = observer.start(operation, provider, model) if observer else None
        return self

    def suspend(self) -> None:
        if self.work:
            self.work.leave()

    def stop(self) -> None:
        self.fail(None)

    def fail(self, error: Any) -> None:
        self.suspend()
        if self.observer and self.work:
            self.observer.finish(self.work, self, error)

    def describe(self, call: Any) -> None:
        raise NotImplementedError


class _Inference(_Ours, InferenceInvocation):
    def __setattr__(self, name: str, value: object) -> None:
        """This flag is the only sign that a stream manager's `__enter__` has got its stream."""
        super().__setattr__(name, value)
        if name == "_request_stream" and value:
            self.suspend()

    @property
    def should_capture_content(self) -> bool:
        return bool(self.observer and self.observer.wants_content)

    def describe(self, call: Any) -> None:
        report_usage(
            call,
            self.input_tokens,
            self.output_tokens,
            self.cache_read_input_tokens,
            self.cache_write_input_tokens,
            self.thinking_tokens,
        )
        given = {name: getattr(self, name) for name in _PARAMETERS}
        report_parameters(call, given | {"reasoning_effort": self.reasoning_level})
        report_parameters(call, self.attributes, "gen_ai.request.")
        # The instrumentation writes "error" for a choice that has no reason yet.
        reasons = [each for each in self.finish_reasons or () if each != "error"] or None
        call.response(model=self.response_model_name, id=self.response_id, finish_reasons=reasons)
        if self.request_stream:
            call.set(stream=True)
            call.update(
                time_to_first_chunk=self.ttfc_seconds, status=None if reasons else "cancelled"
            )
        if call.wants("model.input") and self.input_messages:
            prompt = [_as_dict(each) for each in self.input_messages]
            if instructions := self.system_instruction:
                prompt.insert(0, messages.message("system", map(_as_dict, instructions)))
            messages.note_prompt(call, prompt)
        if call.wants("model.output") and self.output_messages:
            call.content("model.output", [_as_dict(each) for each in self.output_messages])


class _Embedding(_Ours, EmbeddingInvocation):
    def describe(self, call: Any) -> None:
        report_usage(call, self.input_tokens, 0)
        call.response(model=self.response_model_name)


def _as_dict(item: Any) -> Any:
    """A message or a part, without what is absent and without the data of an image or a file."""
    if getattr(item, "type", None) == "blob":
        return messages.other("blob")
    fields = {each.name: getattr(item, each.name) for each in dataclasses.fields(item)}
    if "parts" in fields:
        fields["parts"] = [_as_dict(part) for part in fields["parts"]]
    return {name: messages.plain(value) for name, value in fields.items() if value is not None}


class _Handler:
    """Stands in for the instrumentation's `TelemetryHandler`."""

    def __init__(self, instrumentor: type, captures: bool) -> None:
        self._instrumentor = instrumentor
        self._captures = captures

    def should_capture_content(self) -> bool:
        return self._captures

    def inference(self, provider: str, *, request_model: str | None = None, **more: Any) -> Any:
        observer = _observer(self._instrumentor, embeds=False)
        return _silent(_Inference, provider).begin(observer, "chat", provider, request_model)

    def embedding(self, provider: str, *, request_model: str | None = None, **more: Any) -> Any:
        observer = _observer(self._instrumentor, embeds=True)
        return _silent(_Embedding, provider).begin(observer, "embeddings", provider, request_model)


def _silent(kind: Any, provider: str) -> Any:
    unused = dict.fromkeys(("instruments", "logger", "completion_hook"))
    mode = ContentCapturingMode.NO_CONTENT
    options = {"content_capturing_mode": mode, "start_span": False, "context": Context()}
    return kind(NoOpTracer(), provider=provider, **unused, **options)


def _observer(instrumentor: type, embeds: bool) -> Client | None:
    able = (each for each in _observers.get(instrumentor, ()) if embeds or not each.only_embeddings)
    return next(able, None)


def _instrument(instrumentor: type) -> None:
    """Wraps the client's methods, each with a choice of: not at all, without content, with it."""
    without, with_content = (
        _official_wrappers(instrumentor, captures) for captures in (False, True)
    )

    def choose(method: tuple[str, str]) -> Wrapper:
        module, name = method
        embeds, starts_a_call = module.endswith(".embeddings"), "__" not in name

        def wrapper(wrapped: Any, instance: Any, arguments: Any, options: Any) -> Any:
            observer = _observer(instrumentor, embeds)
            if not observer or (starts_a_call and not observer.should_record()):
                return wrapped(*arguments, **options)
            official = with_content if observer.wants_content else without
            with observer.calling():
                result = official[method](wrapped, instance, arguments, options)
            return _awaited(result, observer) if inspect.iscoroutine(result) else result

        return wrapper

    for module, name in without:
        if not name.endswith(_NOT_WRAPPED):
            wrap_function_wrapper(module, name, choose((module, name)))


async def _awaited(call: Any, observer: Client) -> Any:
    with observer.calling():
        return await call


def _official_wrappers(instrumentor: type, captures: bool) -> dict[tuple[str, str], Wrapper]:
    """By module and method. The instrumentor offers no way to give it a handler or to get these.

    So a copy of it, which leaves the host's singleton alone, runs with two of its module's names
    replaced for that moment. The extras pin its version, and tests call every wrapper.
    """
    wrappers: dict[tuple[str, str], Wrapper] = {}

    def collect(module: str, name: str, wrapper: Wrapper) -> None:
        wrappers[module, name] = wrapper

    replacements = {
        "TelemetryHandler": lambda **_: _Handler(instrumentor, captures),
        "wrap_function_wrapper": collect,
    }
    names = vars(sys.modules[instrumentor.__module__])
    originals = {name: names[name] for name in replacements}
    names.update(replacements)
    try:
        copy = type(instrumentor.__name__, (instrumentor,), {"_instance": None})
        copy().instrument(completion_hook=object(), raise_exception_on_conflict=True)
    finally:
        names.update(originals)
    return wrappers
