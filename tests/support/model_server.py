"""A model server on loopback that speaks OpenAI's and Anthropic's protocols. What it served is the
truth that traces are compared with.

The last prompt that is JSON is a plan; see `tests.adapters.rigs.script.prompt`. These models are
special: `down` always fails, and `flaky` fails until it has been asked three times for one plan.
"""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from tests.adapters.rigs.script import ANSWER, CACHED, INPUT, OUTPUT, REASONING, prompt
from tests.support import wire_formats
from tests.support.runs import CANARY


@dataclass
class Served:
    """One request, and its answer."""

    id: str
    path: str
    request: dict
    plan: dict
    error: str | None = None
    tool: str | None = None
    call_id: str = ""
    arguments: str = ""
    text: str = ANSWER
    usage: dict = field(default_factory=dict)

    @property
    def asked(self):
        return self.request["model"]

    @property
    def answered(self):
        return f"{self.asked}-2027-01-01"


def texts_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from texts_in(each)
    elif value and value.get("role", "user") == "user" and value.get("type") != "tool_result":
        yield from texts_in(value.get("content") or value.get("text"))


class ModelServer:
    def __init__(self):
        self.served = []
        self._numbers = count()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.decide = self.decide
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def decide(self, path, request):
        history = request.get("messages") or request["input"]
        plans = [text for text in texts_in(history) if text.startswith('{"tools"')]
        plan = json.loads(plans[-1] if plans else prompt())
        served = Served(f"id_{next(self._numbers)}", path, request, plan)
        tries = sum(each.asked == "flaky" and each.plan == plan for each in self.served)
        is_down = served.asked == "down" or (served.asked == "flaky" and tries < 2)
        served.error = "down" if is_down or plan.get("model_fails") else plan.get("error")
        self.served.append(served)
        if served.error:
            return served
        sent = json.dumps(history)
        done = sum(map(sent.count, ('"tool_result"', '"function_call_output"', '"role": "tool"')))
        served.tool = [*plan["tools"], None][min(done, len(plan["tools"]))]
        served.call_id = f"call_{served.tool}_{done}{plan.get('id', '')}".replace(CANARY, "")
        takes_none = "transfer_to_expert" in plan["tools"] and "Handoff to" in json.dumps(request)
        given = {} if takes_none else {"input": prompt("lookup")}
        if served.tool == "handoff_to_agent":
            given = {"agent_name": "expert", "message": CANARY}
        served.arguments = plan.get("arguments", json.dumps(given))
        if path.endswith("/embeddings"):
            served.usage = {"input": INPUT}
        elif plan.get("usage", True):
            served.usage = {"input": INPUT, "output": OUTPUT, "cache_read": CACHED}
            served.usage |= {"cache_write": plan.get("cache_writes", 0), "reasoning": REASONING}
        return served


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path = self.path.partition("?")[0]
        served = self.server.decide(path, request)
        protocol = wire_formats.BY_PATH[path.removeprefix("/v1")]
        if served.error:
            status, error = protocol.errors[served.error]
            body = {"type": "error", "error": error | {"message": f"{error['message']} {CANARY}"}}
            self.answer(status, "application/json", json.dumps(body))
        elif request.get("stream"):
            events = (
                f"event: {each.get('type', 'message')}\ndata: {json.dumps(each)}\n\n"
                for each in protocol.events(served)
            )
            self.answer(200, "text/event-stream", "".join(events))
        else:
            self.answer(200, "application/json", json.dumps(protocol.whole(served)))

    def answer(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
