"""How each provider's protocol writes an answer, whole and as a stream."""

import json

OPENAI_ERRORS = {
    "down": (500, {"type": "server_error", "code": None, "message": "It broke."}),
    "rate_limit": (429, {"type": "tokens", "code": "rate_limit_exceeded", "message": "Slow down."}),
    "overflow": (
        400,
        {
            "type": "invalid_request_error",
            "code": "context_length_exceeded",
            "message": "Too much.",
        },
    ),
}


def words(text):
    return [text[:2], text[2:4], text[4:]]


class Chat:
    errors = OPENAI_ERRORS

    def head(self, served, kind):
        tier = served.request.get("service_tier")
        head = {"id": served.id, "object": kind, "created": 1, "model": served.answered}
        return head | {"service_tier": tier}

    def usage(self, served):
        if not (used := served.usage):
            return None
        cache = {"cached_tokens": used["cache_read"], "cache_write_tokens": used["cache_write"]}
        return {
            "prompt_tokens": used["input"],
            "completion_tokens": used["output"],
            "total_tokens": used["input"] + used["output"],
            "prompt_tokens_details": cache,
            "completion_tokens_details": {"reasoning_tokens": used["reasoning"]},
        }

    def reason(self, served):
        return "length" if served.plan.get("cut") else "tool_calls" if served.tool else "stop"

    def calls(self, served):
        function = {"name": served.tool, "arguments": served.arguments}
        call = {"index": 0, "id": served.call_id, "type": "function", "function": function}
        return {"tool_calls": [call]}

    def whole(self, served):
        said = self.calls(served) if served.tool else {"content": served.text}
        message = {"role": "assistant", "content": None} | said
        choice = {"index": 0, "finish_reason": self.reason(served), "message": message}
        head = self.head(served, "chat.completion")
        return head | {"choices": [choice], "usage": self.usage(served)}

    def events(self, served):
        head = self.head(served, "chat.completion.chunk")
        said = [{"content": word} for word in words(served.text)]
        for delta in [{"role": "assistant"}, *([self.calls(served)] if served.tool else said)]:
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": self.reason(served)}]}
        if served.usage and served.request.get("stream_options", {}).get("include_usage"):
            yield head | {"choices": [], "usage": self.usage(served)}
        else:
            served.usage = {}


class Responses:
    errors = OPENAI_ERRORS

    def items(self, served):
        if served.plan.get("hosted"):
            action = {"type": "search", "query": "q"}
            yield {"type": "web_search_call", "id": "w", "status": "completed", "action": action}
            mcp = {"type": "mcp_call", "id": "p", "name": "find", "server_label": "s"}
            yield mcp | {"arguments": "{}", "status": "failed", "error": "down"}
        if served.tool:
            call = {"name": served.tool, "call_id": served.call_id, "arguments": served.arguments}
            yield {"type": "function_call", "id": f"fc_{served.id}", "status": "completed"} | call
            if beside := served.plan.get("beside"):
                other = {"id": "fc", "name": beside, "call_id": "b"}
                yield {"type": "function_call"} | call | other
        else:
            content = [{"type": "output_text", "text": served.text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{served.id}", "role": "assistant"}
            yield message | {"status": "completed", "content": content}

    def whole(self, served):
        usage = None
        if used := served.usage:
            cache = {"cached_tokens": used["cache_read"], "cache_write_tokens": used["cache_write"]}
            usage = {
                "input_tokens": used["input"],
                "output_tokens": used["output"],
                "total_tokens": used["input"] + used["output"],
                "input_tokens_details": cache,
                "output_tokens_details": {"reasoning_tokens": used["reasoning"]},
            }
        cut = served.plan.get("cut")
        return {
            "id": served.id,
            "object": "response",
            "created_at": 1,
            "model": served.answered,
            "service_tier": served.request.get("service_tier"),
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(self.items(served)),
            "usage": usage,
        }

    def events(self, served):
        for number, event in enumerate(self.unnumbered(self.whole(served))):
            yield event | {"type": f"response.{event['type']}", "sequence_number": number}

    def unnumbered(self, whole):
        begun = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        yield {"type": "created", "response": whole | begun}
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {"message": {"content": []}, "function_call": {"arguments": ""}}
            yield at | {"type": "output_item.added", "item": item | empty.get(item["type"], {})}
            if item["type"] == "function_call":
                yield at | {"type": "function_call_arguments.delta", "delta": item["arguments"]}
            elif item["type"] == "message":
                at |= {"content_index": 0}
                [part] = item["content"]
                yield at | {"type": "content_part.added", "part": part | {"text": ""}}
                for word in words(part["text"]):
                    yield at | {"type": "output_text.delta", "delta": word, "logprobs": []}
            yield at | {"type": "output_item.done", "item": item}
        yield {"type": whole["status"], "response": whole}


class Embeddings:
    errors = OPENAI_ERRORS

    def whole(self, served):
        data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), served.usage["input"])
        return {"object": "list", "model": served.answered, "data": data, "usage": usage}


class Messages:
    errors = {
        "down": (500, {"type": "api_error", "message": "It broke."}),
        "rate_limit": (429, {"type": "rate_limit_error", "message": "Slow down."}),
        "overflow": (
            400,
            {
                "type": "invalid_request_error",
                "message": "prompt is too long: 9 tokens > 8 maximum",
            },
        ),
    }

    def blocks(self, served):
        if served.plan.get("hosted"):
            failure = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
            for call_id, content in (("w", []), ("p", failure)):
                call = {"id": call_id, "name": "web_search", "input": {"query": "q"}}
                yield {"type": "server_tool_use"} | call
                yield {"type": "web_search_tool_result", "tool_use_id": call_id, "content": content}
        if served.tool:
            call = {"id": served.call_id, "name": served.tool}
            yield {"type": "tool_use", "input": json.loads(served.arguments)} | call
        else:
            yield {"type": "text", "text": served.text}

    def whole(self, served):
        used = served.usage
        written = used["cache_write"]
        by_lifetime = {"ephemeral_5m_input_tokens": written - written // 3}
        usage = {
            "input_tokens": used["input"] - used["cache_read"] - written,
            "output_tokens": used["output"],
            "output_tokens_details": {"thinking_tokens": used["reasoning"]},
            "cache_read_input_tokens": used["cache_read"],
            "cache_creation_input_tokens": written,
            "cache_creation": by_lifetime | {"ephemeral_1h_input_tokens": written // 3},
        }
        reason = "tool_use" if served.tool else "end_turn"
        return {
            "id": served.id,
            "type": "message",
            "role": "assistant",
            "model": served.answered,
            "content": list(self.blocks(served)),
            "stop_reason": "max_tokens" if served.plan.get("cut") else reason,
            "usage": usage,
        }

    def events(self, served):
        whole = self.whole(served)
        so_far = whole["usage"] | {"output_tokens": 1, "output_tokens_details": None}
        begun = {"content": [], "stop_reason": None, "usage": so_far}
        yield {"type": "message_start", "message": whole | begun}
        for index, block in enumerate(whole["content"]):
            empty = {key: type(block[key])() for key in ("text", "input") if key in block}
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            deltas = []
            if "text" in block:
                deltas = [{"type": "text_delta", "text": word} for word in words(block["text"])]
            elif "input" in block:
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        usage = {key: n for key, n in whole["usage"].items() if key != "cache_creation"}
        delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}


BY_PATH = {
    "/chat/completions": Chat(),
    "/responses": Responses(),
    "/embeddings": Embeddings(),
    "/messages": Messages(),
}
