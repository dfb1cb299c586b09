import pytest

from tests.server.scripted import CALL, PARAMETERS, SECOND_TURN, THOUGHT

anthropic = pytest.importorskip("anthropic")

REQUEST = {
    "model": "claude-haiku",
    "max_tokens": 200,
    "messages": [{"role": "user", "content": "Weather?"}],
    "tools": [{"name": "weather", "input_schema": PARAMETERS}, {"type": "web_search_20250305", "name": "web_search"}],
}


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client.messages


def streamed(claude, **request):
    with claude.stream(**request) as stream:
        return stream.get_final_message()


def summary(message):
    blocks = [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


@pytest.mark.parametrize("per_step", [1, 100])
def test_thinking_text_and_tool_use(server, claude, per_step):
    server.model.say(f"{THOUGHT}I will look.\n{CALL}", per_step=per_step, cached_tokens=16)
    request = REQUEST | {"thinking": {"type": "adaptive"}}
    blocks = [
        {"type": "thinking", "thinking": "Let me think."},
        {"type": "text", "text": "I will look."},
        {"type": "tool_use", "name": "weather", "input": {"city": "Zürich"}},
    ]
    total = claude.count_tokens(**{key: value for key, value in request.items() if key != "max_tokens"}).input_tokens
    for message in (claude.create(**request), streamed(claude, **request)):
        assert summary(message) == (blocks, "tool_use", None)
        assert message.content[0].signature
        assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (total - 16, 16)
    assert total == len(server.model.submits()[0].prompt)


def test_history_gives_the_prompt_that_chat_gives(server, claude):
    server.model.say(THOUGHT + CALL)
    reply = claude.create(**REQUEST)
    call = reply.content[1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "rain"}]}
    history = [
        *REQUEST["messages"],
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result, {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}}]},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f3", "Be brief.")]
    claude.create(**REQUEST | {"messages": history, "system": system, "thinking": {"type": "disabled"}})
    server.post("/v1/chat/completions", **SECOND_TURN)
    assert server.model.submits()[1].prompt == server.model.submits()[2].prompt


@pytest.mark.parametrize(
    ("options", "text", "stop"),
    [
        ({}, "one two three", ("end_turn", None)),
        ({"max_tokens": 2}, "one two", ("max_tokens", None)),
        ({"stop_sequences": [" th"]}, "one two", ("stop_sequence", " th")),
    ],
)
def test_stop_reasons(server, claude, options, text, stop):
    server.model.say("one two three")
    for message in (claude.create(**REQUEST | options), streamed(claude, **REQUEST | options)):
        assert summary(message) == ([{"type": "text", "text": text}], *stop)


@pytest.mark.parametrize(
    ("options", "thinks"), [({}, False), ({"thinking": {"type": "enabled", "budget_tokens": 9}}, True)]
)
def test_thinking_is_off_unless_asked_for(server, claude, options, thinks):
    claude.create(**REQUEST | options)
    assert server.model.last_prompt().endswith("assistant\n") == thinks
    rules = server.model.submits()[0].rules
    assert (rules and rules.thinking_budget) == (9 if thinks else None)


def test_a_final_assistant_turn_is_continued(server, claude):
    claude.create(**REQUEST | {"messages": [*REQUEST["messages"], {"role": "assistant", "content": "It is"}]})
    assert server.model.last_prompt().endswith("It is")


def test_a_broken_call_is_never_offered(server, claude):
    server.model.say(CALL.replace('"}}', '", ]]'))
    assert {block.type for block in claude.create(**REQUEST).content} == {"text"}
    with pytest.raises(anthropic.APIStatusError, match="malformed tool call"):
        streamed(claude, **REQUEST)


def test_errors_have_anthropics_shape(server, claude):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 5\d{3} tokens > 4095 maximum") as caught:
        claude.create(**REQUEST | {"messages": [{"role": "user", "content": "word " * 5000}]})
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.NotFoundError):
        claude.create(**REQUEST | {"model": "other"})
    server.model.script(fault="nan", fault_after=1)
    with pytest.raises(anthropic.APIStatusError, match="NaN"):
        streamed(claude, **REQUEST)


def test_prefill_is_filled_with_pings(server, claude):
    server.model.say("Hi", prefill_seconds=0.5)
    assert server.post("/v1/messages?beta=true", **REQUEST, stream=True).text.startswith("event: ping\n")
    assert streamed(claude, **REQUEST).content[0].text == "Hi"
