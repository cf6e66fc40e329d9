"""Seeded random conversations, as request bodies for each of the four chat APIs."""

import itertools
import json
import random
import re
from dataclasses import dataclass, field

CHAT, RESPONSES, MESSAGES, OLLAMA = ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat")
MARKER = re.compile(r"mark\d+z")
"""Each text that must reach the prompt has one. Reasoning has none, because templates omit it by design."""

STRING = {"type": "string"}
PARAMETER_SCHEMAS = [
    STRING,
    True,
    False,
    {},
    {"type": "null"},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": {"type": "array"}},
    {"type": "array", "items": STRING, "minItems": 1, "description": "A list."},
    {"type": "array", "items": [STRING, {"type": "integer"}]},
    {"type": "array", "prefixItems": [STRING, True], "items": False},
    {"type": ["string", "null"], "description": "Optional."},
    {"type": ["array", "object", "null"]},
    {"type": "string", "enum": ["a", "b"], "default": None},
    {"type": "string", "pattern": r"^(?!\.)[\w.]+$", "format": "email", "maxLength": 2**53},
    {"type": "string", "description": None, "enum": None},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 2**53 - 1},
    {"type": "boolean", "default": False},
    {"enum": ["a", 1, None]},
    {"const": "a"},
    {"anyOf": [{"type": "array"}, {"type": "null"}], "default": None},
    {"oneOf": [STRING, {"type": "number"}, False], "default": 3},
    {"allOf": [{"$ref": "#/$defs/Point"}], "description": "A point."},
    {"type": "object"},
    {"type": "object", "required": ["undefined"]},
    {"type": "object", "additionalProperties": {"type": "array"}},
    {"type": "object", "properties": {"items": True, "type": STRING}, "additionalProperties": False},
    {"$ref": "#/$defs/Point"},
    {"$ref": "#/$defs/Point/properties/tags"},
    {"type": "array", "items": {"$ref": "#"}},
]
_DEFINITIONS = {"Point": {"type": "object", "properties": {"x": {"type": "number"}, "tags": {"type": "array"}}}}
_ANSWER_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}, "data": True}, "required": ["ok"]}


@dataclass
class Conversation:
    """`messages` and `tools` are in the chat form. `expected_error` is part of the message of an expected 400."""

    messages: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    answer_schema: dict | None = None
    expected_error: str | None = None

    @property
    def markers(self):
        return set(MARKER.findall(json.dumps([self.messages, self.tools])))


def generate_conversation(seed):
    return _ConversationGenerator(seed).generate()


class _ConversationGenerator:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._numbers = itertools.count()

    def _sample_bool(self, probability):
        return self._random.random() < probability

    def _make_text(self):
        return self._random.choice(["{}", "Say {}.", ' "{}"\n\né ']).format(f"mark{next(self._numbers)}z")

    def _make_turn(self, role):
        if self._sample_bool(0.12):
            return {"role": role, "content": ""}
        parts = [{"type": "text", "text": self._make_text()} for _ in range(self._random.randint(1, 3))]
        turn = {"role": role, "content": parts if self._sample_bool(0.25) else parts[0]["text"]}
        if role == "assistant" and self._sample_bool(0.3):
            turn |= {"reasoning_content": "Let me think."} | ({"content": ""} if self._sample_bool(0.3) else {})
        return turn | ({"name": "sam"} if self._sample_bool(0.1) else {})

    def _make_tool(self, name):
        schemas = self._random.sample(PARAMETER_SCHEMAS, self._random.randint(1, 4))
        properties = {f"p{index}": schema for index, schema in enumerate(schemas)}
        parameters = {"type": "object", "properties": properties}
        parameters |= {"$defs": _DEFINITIONS} if "$defs" in str(schemas) else {}
        parameters |= {"required": ["p0"]} if self._sample_bool(0.6) and schemas[0] is not False else {}
        if self._sample_bool(0.15):
            parameters = self._random.choice([{}, {"type": "object"}, {"type": "object", "properties": {}}])
        return {"name": name, "description": self._make_text(), "parameters": parameters}

    def _make_call_turn(self):
        calls = []
        for index in range(self._random.choice([1, 1, 2, 3])):
            number = next(self._numbers)
            ids = [f"call_{number:024}", f"toolu_{number}", f"a{number:08}", f"call_{index}", f"functions.f:{number}"]
            arguments = {"p0": self._make_text(), "p1": self._random.choice([1, None, True, ["a"], {"b": 1.5}])}
            function = {
                "name": self._random.choice(["read", "write"]),
                "arguments": {} if self._sample_bool(0.1) else arguments,
            }
            calls.append({"id": self._random.choice(ids), "type": "function", "function": function})
        turn = self._make_turn("assistant") if self._sample_bool(0.5) else {"role": "assistant", "content": ""}
        return turn | {"tool_calls": calls}

    def _make_result(self, call_id):
        return {"role": "tool", "tool_call_id": call_id, "content": self._make_turn("tool")["content"]}

    def _make_exchange(self):
        turn = self._make_call_turn()
        following = [self._make_result(call["id"]) for call in turn["tool_calls"] if self._sample_bool(0.9)]
        if not following or self._sample_bool(0.15):
            following.append(self._make_turn(self._random.choice(["user", "system"])) | {"content": self._make_text()})
        if self._sample_bool(0.3):
            self._random.shuffle(following)
        return [turn, *following]

    def generate(self):
        conversation = Conversation()
        if self._sample_bool(0.7):
            conversation.tools = [self._make_tool(name) for name in ("read", "write")]
        if self._sample_bool(0.1):
            conversation.answer_schema = _ANSWER_SCHEMA
        messages = conversation.messages
        messages += [self._make_turn("system")] * self._sample_bool(0.5) + [
            self._make_turn("user")
        ] * self._sample_bool(0.75)
        weights = {"user": 6, "assistant": 5, "exchange": 5, "system": 1, "developer": 1, "orphan": 1}
        for kind in self._random.choices(
            list(weights), list(weights.values()), k=self._random.randint(not messages, 6)
        ):
            if kind == "exchange":
                messages += self._make_exchange()
            else:
                messages.append(self._make_result("orphan") if kind == "orphan" else self._make_turn(kind))
        if conversation.answer_schema and any(message["role"] == "assistant" for message in messages[-1:]):
            conversation.answer_schema = None  # a random prefill would not follow it
        if conversation.tools and self._sample_bool(0.03):
            conversation.tools[1]["parameters"] = {"type": "object", "properties": {"p0": {"type": "text"}}}
            conversation.expected_error = "the tool write are not a valid JSON Schema"
        elif self._sample_bool(0.02):
            messages.append(self._make_call_turn())
            conversation.expected_error = "its result must follow"
        return conversation


def build_request(route, conversation, **options):
    """Return the body of a request. `options` are sampling parameters, which Ollama's form nests."""
    builders = {CHAT: _build_chat, RESPONSES: _build_responses, MESSAGES: _build_messages, OLLAMA: _build_ollama}
    return builders[route](conversation) | ({"options": options} if route == OLLAMA else options)


def _list_texts(message):
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def _build_chat(conversation):
    messages = json.loads(json.dumps(conversation.messages))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    body = {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in conversation.tools]}
    if schema := conversation.answer_schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return body


def _build_responses(conversation):
    items = []
    for message in conversation.messages:
        content = message["content"]
        part_type = "output_text" if message["role"] == "assistant" else "input_text"
        content = content if isinstance(content, str) else [part | {"type": part_type} for part in content]
        if reasoning := message.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]})
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": content})
        elif content or "tool_calls" not in message:
            items.append({"role": message["role"], "content": content})
        for call in message.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
            items.append({"type": "function_call", "call_id": call["id"], **function})
    body = {"input": items, "tools": [{"type": "function", **tool} for tool in conversation.tools]}
    if schema := conversation.answer_schema:
        body["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
    return body


def _build_messages(conversation):
    body = {"messages": []}
    for index, message in enumerate(conversation.messages):
        role, content = (
            {"developer": "system", "tool": "user"}.get(message["role"], message["role"]),
            message["content"],
        )
        if message["role"] == "tool":
            content = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}]
        elif "tool_calls" in message or "reasoning_content" in message:
            content = [{"type": "thinking", "thinking": message.get("reasoning_content", "")}]
            content += [{"type": "text", "text": text} for text in _list_texts(message) if text]
            for call in message.get("tool_calls", ()):
                name, arguments = call["function"].values()
                content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        if role == "system" and index == 0 and len(conversation.messages) > 1:
            body["system"] = content
        else:
            body["messages"].append({"role": role, "content": content})
    body["tools"] = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        for tool in conversation.tools
    ]
    if schema := conversation.answer_schema:
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    return body


def _build_ollama(conversation):
    """Ollama's clients send no call IDs."""
    messages = [
        {
            "role": message["role"],
            "content": "\n".join(_list_texts(message)),
            "thinking": message.get("reasoning_content"),
            "tool_calls": [{"function": call["function"]} for call in message.get("tool_calls", ())],
        }
        for message in conversation.messages
    ]
    tools = [{"type": "function", "function": tool} for tool in conversation.tools]
    return {"messages": messages, "tools": tools, "format": conversation.answer_schema, "stream": False}
