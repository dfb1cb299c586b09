import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from paceline.parsers import fold
from paceline.server.prompts import ChatOptions
from tests.prompts.conftest import SHIPPED
from tests.prompts.toys import calling, result, said, tool

EVERY_TEMPLATE = [*SHIPPED, "deepseek"]
SEARCH = tool(
    "search",
    {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "Words to find."},
            "Mode": {"type": "string", "enum": ["fast", "full"], "nullable": True},
            "limit": {"type": "integer", "default": 3},
            "type": {"type": "array", "items": {"type": "string", "enum": ["a", "b"], "maxLength": 1}},
            "env": {"type": "object", "additionalProperties": {"type": "string"}},
            "spans": {
                "type": "array",
                "items": {"type": "object", "properties": {"lo": {"type": "number"}}, "required": ["lo"]},
            },
            "where": {"type": "object", "properties": {"items": {"type": "boolean"}}, "required": ["items"]},
        },
        "required": ["query"],
    },
)
CLOCK = tool("clock", {"type": "object", "properties": {}})
ARGUMENTS = {"query": 'a "b"\n<td> é', "limit": 2, "spans": [{"lo": 1e-05}], "where": {"items": True}, "Mode": None}
LOOP = [
    said("system", " Be brief. "),
    said("user", "Find it.\n"),
    calling(("search", ARGUMENTS), ("clock", {}), reasoning_content="Two calls."),
    result(0, " 3 < 4 rows\n"),
    result(1, "noon"),
    calling(("clock", {}), reasoning_content="Again."),
    result(0, "one"),
    said("assistant", "Found.", reasoning_content="Enough."),
    said("user", "Thanks, and <td> 123?"),
]
reference = cache(AutoTokenizer.from_pretrained)


def thinking(enabled, **options):
    return ChatOptions(chat_template_kwargs={"enable_thinking": enabled}, **options)


@pytest.mark.parametrize("toy", SHIPPED, indirect=True)
@pytest.mark.parametrize(
    "variables", [{}, {"enable_thinking": False}, {"enable_thinking": True, "preserve_thinking": True}]
)
def test_ordinary_prompt_equals_the_checkpoints_own(toy, variables):
    histories = [LOOP[start:end] for start in (0, 1) for end in (2, 5, 7, 8, 9)]
    for messages in histories:
        messages = [message | {"content": message["content"] or ""} for message in messages]
        for tools in (None, [SEARCH, CLOCK]):
            for prompted in (True, False):
                own = reference(toy.folder).apply_chat_template(
                    messages, tools=tools, add_generation_prompt=prompted, return_dict=False, **variables
                )
                options = ChatOptions(tools=tools, chat_template_kwargs=variables, add_generation_prompt=prompted)
                ours = toy.prompter.chat(messages, options).token_ids
                assert toy.text(ours) == toy.text(own)
                assert ours == own


@pytest.mark.parametrize("toy", ["gemma-31b", "qwen3.8"], indirect=True)
def test_content_parts_equal_the_checkpoints_own(toy):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two <"}]
    messages = [said("system", parts), said("user", parts), calling(("clock", {}), content=""), result(0, parts)]
    own = reference(toy.folder).apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert toy.prompter.chat(messages, ChatOptions()).token_ids == own


def test_deepseek_prompt(toys):
    toy = toys("deepseek")
    messages = [*LOOP[:2], calling(("search", {"query": "a", "limit": [2]}), ("clock", {}), reasoning="R"), *LOOP[3:5]]
    text = toy.text(toy.prompter.chat(messages, thinking(True, tools=[CLOCK, CLOCK])).token_ids)
    assert text.startswith("<｜begin▁of▁sentence｜> Be brief. \n\n## Tools\n\nYou have access")
    listed = json.dumps(CLOCK["function"])
    assert text.endswith(
        f"format:\n<functions>\n{listed}\n{listed}\n</functions>\n<｜User｜>Find it.\n<｜Assistant｜><think>R</think>"
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="search">\n'
        '<｜DSML｜parameter name="query" string="true">a</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="limit" string="false">[2]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="clock">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>'
        "\n\n<function_results>\n<result> 3 < 4 rows\n</result>\n<result>noon</result>\n</function_results>\n\n<think>"
    )
    later = [said("user", "a"), said("assistant", "b", reasoning="dropped"), said("user", "c")]
    assert toy.text(toy.prompter.chat(later, ChatOptions()).token_ids) == (
        "<｜begin▁of▁sentence｜><｜User｜>a<｜Assistant｜></think>b<｜end▁of▁sentence｜><｜User｜>c<｜Assistant｜></think>"
    )


def test_gemma_keeps_text_before_its_call_and_the_turn_open(toys):
    toy = toys("gemma")
    messages = [said("user", "a"), calling(("clock", {}), content="Looking."), result(0, "noon")]
    assert toy.text(toy.prompter.chat(messages, ChatOptions()).token_ids).endswith(
        '<|turn>model\nLooking.<|tool_call>call:clock{}<tool_call|><|tool_response>response:clock{value:<|"|>noon<|"|>}'
        "<tool_response|>"
    )
    interrupted = [*messages[:2], said("user", "stop")]
    assert "<tool_call|><turn|>\n<|turn>user" in toy.text(toy.prompter.chat(interrupted, ChatOptions()).token_ids)


def test_gemma_shows_the_types_behind_references_and_unions(toys):
    toy = toys("gemma")
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    properties = {
        "a": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "b": {"$ref": "#/$defs/Node"},
        "c": {"type": ["string", "boolean"]},
        "d": {"allOf": [{"const": "x"}]},
    }
    options = ChatOptions(tools=[tool("f", {"properties": properties, "$defs": {"Node": node}})])
    assert (
        "parameters:{properties:{a:{nullable:true,type:'INTEGER'},"
        "b:{properties:{next:{properties:{},type:'OBJECT'}},type:'OBJECT'},"
        "c:{anyOf:[{type:'STRING'},{type:'BOOLEAN'}]},d:{enum:['x'],type:'STRING'}},type:'OBJECT'}}"
    ) in toy.text(toy.prompter.chat([said("user", "a")], options).token_ids).replace('<|"|>', "'")


def test_references_cannot_multiply_a_prompt(toys):
    levels = {
        f"L{level}": {"type": "object", "properties": {f"p{at}": {"$ref": f"#/$defs/L{level + 1}"} for at in range(10)}}
        for level in range(10)
    }
    options = ChatOptions(tools=[tool("f", {"$ref": "#/$defs/L0", "$defs": levels})])
    assert len(toys("gemma").prompter.chat([said("user", "a")], options).token_ids) < 50 * len(json.dumps(levels))


TEXT = st.lists(st.sampled_from([*"ab \n\t\"'\\<>{}[],:`é🌧", "null", "12", "</p>", "</parameter>x", "true"])).map(
    "".join
)
KEYS = st.from_regex(r"[a-zA-Z_][\w.-]{0,6}", fullmatch=True, alphabet="abcXY_.-1")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
PROSE = st.sampled_from(["", "Let me see.", "a < b\n\nand `c`:"])
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
STOPS = ("<|tool_response>", "<|im_end|>\n", "<｜end▁of▁sentence｜>")


@pytest.mark.parametrize("toy", [*EVERY_TEMPLATE, "gemma"], indirect=True)
@settings(max_examples=60)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=4), min_size=1, max_size=3), PROSE, st.integers(1, 12))
def test_calls_survive_the_template_and_the_next_turn_extends_the_last(toy, calls, content, size):
    named = [(f"f{index}", arguments) for index, arguments in enumerate(calls)]
    tools = [
        tool(name, {"properties": {key: {"type": TYPES.get(type(value), "null")} for key, value in arguments.items()}})
        for name, arguments in named
    ]
    question = [said("user", "Go.")]
    first = toy.prompter.chat(question, thinking(True, tools=tools))
    turn = [*question, calling(*named, content=content, reasoning="I think.")]
    rendered = toy.text(toy.prompter.chat(turn, thinking(True, tools=tools, add_generation_prompt=False)).token_ids)
    prompt = toy.text(first.token_ids)
    output = next(rendered.removesuffix(stop) for stop in STOPS if rendered.endswith(stop)).removeprefix(prompt)

    parser = first.parser()
    events = [event for at in range(0, len(output), size) for event in parser.feed(output[at : at + size])]
    reply = fold(events + parser.finish())
    parsed = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    assert (reply.reasoning, reply.content) == ("I think.", content)
    assert json.dumps(parsed, sort_keys=True) == json.dumps(named, sort_keys=True)

    sent_back = calling(
        *((c.name, c.arguments) for c in reply.tool_calls), content=reply.content, reasoning=reply.reasoning
    )
    second = toy.prompter.chat([*question, sent_back, result(0, "ok")], thinking(True, tools=tools))
    cached = first.token_ids + toy.prompter.encode(output, add_special_tokens=False)
    assert second.token_ids[: len(cached)] == cached
