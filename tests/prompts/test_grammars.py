"""Walks at random under the engine's masks, and checks what the parser makes of that against jsonschema."""

import json
import re
from functools import cache

import jsonschema
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paceline.engine.grammar import RuleBook
from paceline.engine.protocol import Sampling, Submit
from paceline.parsers import fold
from paceline.server.errors import RequestError
from paceline.server.prompts import ChatOptions, Shape
from tests.prompts.conftest import BUILT
from tests.prompts.test_templates import CLOCK, STOPS, thinking
from tests.prompts.toys import calling, said, tool

QUESTION = [said("user", "Go.")]
WORD = {"type": "string", "maxLength": 5}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1}}}


def record(properties, **extra):
    return {"type": "object", "properties": properties, "additionalProperties": False, **extra}


SCHEMAS = [
    record({"a": WORD, "n": {"type": "integer", "minimum": 3, "maximum": 40}}, required=["n"]),
    record({"mode": {"enum": ["on", "once", 2]}, "x": {"anyOf": [WORD, {"type": "null"}]}}, required=["mode", "x"]),
    record({"id": {"type": "string", "pattern": r"^[a-c]{2}/\d$"}, "ok": {"type": "boolean"}}, required=["id"]),
    record({"list": {"type": "array", "items": record({"w": WORD}), "minItems": 1, "maxItems": 2}}, required=["list"]),
    record({"tree": {"$ref": "#/$defs/Tree"}}, required=["tree"], **{"$defs": {"Tree": record(TREE["properties"])}}),
    record({"day": {"type": "string", "format": "date"}, "odd key>": {"const": 1}}, required=["day", "odd key>"]),
    {"anyOf": [record({"a": {"type": "null"}}, required=["a"]), record({"b": {"type": "boolean"}}, required=["b"])]},
]
every_syntax = pytest.mark.parametrize("toy", BUILT, indirect=True)
rule_book = cache(RuleBook)


class Walk:
    def __init__(self, toy, options):
        self.toy = toy
        self.chat = toy.prompter.chat(QUESTION, options)
        self.size = toy.prompter.tokenizer.get_vocab_size()
        sampling = Sampling(max_tokens=1, stop_ids=toy.prompter.stop_ids)
        request = Submit(id=0, prompt=[0], sampling=sampling, rules=self.chat.rules)
        self.constraint = rule_book(toy.folder, self.size).start(request).result()
        self.tokens = []

    def legal(self):
        masks = np.zeros((1, -(-self.size // 32)), np.int32)
        self.constraint.fill([0], [-1], masks)
        return np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little")).tolist()

    def take(self, token):
        self.constraint.advance([token])
        self.tokens.append(token)

    def write(self, text):
        """False as soon as a token of `text` is masked."""
        for token in self.toy.prompter.encode(text, add_special_tokens=False):
            if token not in self.legal():
                return False
            self.take(token)
        return True

    def may_stop(self):
        return self.toy.prompter.stop_ids[0] in self.legal()

    def wander(self, seed):
        random = np.random.default_rng(seed)
        while not self.may_stop():
            assert len(self.tokens) < 2000
            self.take(int(random.choice(self.legal())))
        parser = self.chat.parser()
        return fold(parser.feed(self.toy.text(self.tokens)) + parser.finish())


@every_syntax
@pytest.mark.parametrize("schema", SCHEMAS)
def test_required_call_satisfies_its_schema(toy, schema):
    options = thinking(False, tools=[tool("f.1", schema, strict=True)], tool_choice="required")
    for seed in range(6):
        reply = Walk(toy, options).wander(seed)
        assert ({call.name for call in reply.tool_calls}, reply.content) == ({"f.1"}, "")
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("toy", ["gemma", "deepseek", "qwen3", "qwen3.8"], indirect=True)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_grammar_admits_what_the_template_writes(toy, choice):
    tools = [tool(f"f{index}", schema, strict=True) for index, schema in enumerate(SCHEMAS[:5])]
    tools += [CLOCK, tool("write", {"properties": {"text": {"type": "string", "format": "uri"}}})]
    calls = [
        ("f0", {"a": "x\ny", "n": 7}),
        ("f1", {"mode": "once", "x": None}),
        ("f2", {"id": "ab/1", "ok": True}),
        ("f3", {"list": [{"w": "é"}, {}]}),
        ("f4", {"tree": {"kids": [{"kids": []}]}}),
    ]
    if toy.prompter.tool_format.name != "hermes":
        calls += [("write", {"text": "</p>\n<b> \n"}), ("write", {"text": ""})]
    turn = calling(*calls, ("clock", {}), reasoning="Hm.", content="Text first." if choice == "auto" else "")
    walk = Walk(toy, thinking(True, tools=tools, tool_choice=choice))
    whole = toy.text(
        toy.prompter.chat([*QUESTION, turn], thinking(True, tools=tools, add_generation_prompt=False)).token_ids
    )
    output = next(whole.removesuffix(stop) for stop in STOPS if whole.endswith(stop))
    assert walk.write(output.removeprefix(toy.text(walk.chat.token_ids))), toy.text(walk.tokens)
    assert walk.may_stop()


@every_syntax
def test_named_choice_makes_that_one_call(toy):
    choice = {"type": "function", "function": {"name": "clock"}}
    walk = Walk(toy, thinking(False, tools=[tool("other", SCHEMAS[0]), CLOCK], tool_choice=choice))
    assert [(call.name, call.arguments) for call in walk.wander(0).tool_calls] == [("clock", "{}")]
    assert walk.legal() == toy.prompter.stop_ids


@pytest.mark.parametrize("toy", [name for name in BUILT if name != "plain"], indirect=True)
def test_strict_tool_binds_only_once_the_model_calls(toy):
    walk = Walk(toy, thinking(False, tools=[tool("f", SCHEMAS[0], strict=True)]))
    assert walk.write("Any <text> at all.")
    assert walk.may_stop()
    opener = toy.prompter.tool_format.openers[0]
    assert walk.write("\n" + opener + ("function_calls>\n" if "DSML" in opener else ""))
    jsonschema.validate(json.loads(walk.wander(0).tool_calls[0].arguments), SCHEMAS[0])


ANSWERS = [
    (
        Shape(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS[0]}}),
        r'(?s)\{.*"n".*\}',
    ),
    (Shape(structured_outputs={"json": json.dumps({"type": "boolean"})}), "true|false"),
    (Shape(structured_outputs={"regex": r"^[0-9]{2}/[ab]$"}), "[0-9]{2}/[ab]"),
    (Shape(structured_outputs={"choice": ["yes", 'n"o', "🌧"]}), 'yes|n"o|🌧'),
    (Shape(structured_outputs={"grammar": 'root ::= "a" [0-9] "b"'}), "a[0-9]b"),
    (Shape(structured_outputs={"grammar": 'start: "(" /[xy]/ ")"'}), r"\([xy]\)"),
]


@pytest.mark.parametrize("toy", ["gemma", "deepseek", "hermes", "spelt-hermes"], indirect=True)
@pytest.mark.parametrize(("shape", "pattern"), ANSWERS)
def test_answer_is_constrained_after_free_reasoning(toy, shape, pattern):
    markers = toy.prompter.reasoning_format
    walk = Walk(toy, thinking(True, shape=shape))
    assert walk.write(("" if walk.chat.parser().in_reasoning else markers.opener) + "Free { text.")
    assert not walk.may_stop()
    assert walk.write(markers.closer)
    reply = walk.wander(0)
    assert reply.reasoning == "Free { text."
    assert re.fullmatch(pattern, reply.content)
    assert re.fullmatch(pattern, Walk(toy, thinking(False, shape=shape)).wander(1).content)


def test_json_object_has_bounded_whitespace(toys):
    options = ChatOptions(shape=Shape(response_format={"type": "json_object"}))
    assert Walk(toys("plain"), options).write('{\n  "a": [1]\n}')
    assert not Walk(toys("plain"), options).write("[")
    assert not Walk(toys("plain"), options).write("{" + "\n" * 50)


@pytest.mark.parametrize("toy", ["gemma", "hermes"], indirect=True)
def test_tools_stay_callable_beside_a_response_format(toy):
    options = thinking(False, tools=[CLOCK], shape=ANSWERS[1][0])
    assert Walk(toy, options).write("true")
    walk = Walk(toy, options)
    assert walk.write(toy.prompter.tool_format.openers[0])
    assert walk.wander(0).tool_calls[0].name == "clock"


def test_structural_tag(toys):
    structure = {"begin": "<fn=a>", "schema": {"type": "boolean"}, "end": "</fn>"}
    options = ChatOptions(
        shape=Shape(response_format={"type": "structural_tag", "structures": [structure], "triggers": ["<fn="]})
    )
    walk = Walk(toys("plain"), options)
    assert walk.write("text <fn=")
    assert re.fullmatch("text <fn=a>(true|false)</fn>.*", walk.wander(0).content, re.DOTALL)


@pytest.mark.parametrize("toy", ["deepseek", "gemma", "spelt-hermes"], indirect=True)
def test_budget_ends_reasoning_and_the_grammar_takes_over(toy):
    walk = Walk(toy, thinking(True, thinking_token_budget=12, shape=ANSWERS[1][0]))
    assert walk.write("" if walk.chat.parser().in_reasoning else toy.prompter.reasoning_format.opener)
    reply = walk.wander(0)
    assert reply.reasoning
    assert reply.content in ("true", "false")
    assert len(walk.tokens) < 35


def test_bad_words_are_banned_with_and_without_a_space(toys):
    options = ChatOptions(shape=Shape(bad_words=["zebra", ""]))
    assert [Walk(toys("plain"), options).write(text) for text in ("zebra", "a zebra", "zebu")] == [False, False, True]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("outputs", "problem"),
    [
        ({"json": {"type": "text"}}, "Invalid type: text"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"$ref": "#/missing"}}, "missing"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "nsatisfiable"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": nested(65)}, "64 levels"),
        ({"regex": "a" * (1 << 20)}, "larger than"),
        ({"regex": "("}, "regex"),
        ({"regex": ""}, "must not be empty"),
        ({"choice": []}, "must not be empty"),
        ({"choice": [1]}, r"choice\[0\]"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: a\na[max_tokens=3]: /.*/"}, "rollback"),
        ({"regex": "a", "choice": ["a"]}, "only one"),
        ({"regexp": "a"}, "needs one of"),
    ],
)
def test_what_cannot_be_enforced_is_refused(toys, outputs, problem):
    with pytest.raises(RequestError, match=problem):
        toys("plain").prompter.rules(Shape(structured_outputs=outputs))


KEYWORDS = "type properties required items enum const anyOf oneOf allOf $ref pattern minLength maxItems format a"
JUNK = st.recursive(
    st.sampled_from([None, True, False, 1, -1, 2.5, "a", "(", "#", "#/properties/a", "string", "object", "array"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("toy", ["gemma", "xml"], indirect=True)
@settings(max_examples=300)
@example(schema={"maxItems": None, "items": {}, "pattern": True}, strict=False, at_root=False)
@given(schema=JUNK, strict=st.booleans(), at_root=st.booleans())
def test_any_schema_gives_a_grammar_or_a_refusal(toy, schema, strict, at_root):
    tools = [tool("f", schema if at_root else {"properties": {"a": schema}}, strict=strict)]
    try:
        assert toy.prompter.chat(QUESTION, ChatOptions(tools=tools, tool_choice="required")).rules.grammar
    except RequestError as error:
        assert error.param == "tools"


@pytest.mark.parametrize("toy", ["gemma", "xml", "deepseek"], indirect=True)
def test_large_toolboxes_and_enums(toy):
    words = record({"w": {"enum": [f"word{index}" for index in range(5000)]}}, required=["w"])
    for tools in ([tool("f", words)], [tool(f"f{index}", SCHEMAS[0]) for index in range(1024)]):
        assert Walk(toy, thinking(False, tools=tools, tool_choice="required")).wander(0).tool_calls


def test_only_a_strict_tool_is_refused_for_a_pattern_that_cannot_be_enforced(toys):
    schema = record({"a": {"type": "string", "pattern": "^(?!x).$", "maxLength": 1}}, required=["a"])
    assert Walk(toys("xml"), thinking(False, tools=[tool("f", schema)], tool_choice="required")).wander(0).tool_calls
    with pytest.raises(RequestError, match="schema of `f`"):
        Walk(toys("xml"), thinking(False, tools=[tool("f", schema, strict=True)]))


@pytest.mark.parametrize(("toy", "text"), [("gemma", "a<td>b"), ("hermes", "a<tool_call>b")], indirect=["toy"])
def test_answer_may_spell_an_added_token(toy, text):
    assert Walk(toy, thinking(False, shape=Shape(structured_outputs={"choice": [text]}))).wander(0).content == text
