"""A reader for each syntax of tool call. Each starts at the call's first character and reads one call."""

import re
from collections.abc import Callable

from paceline.parsers.scanner import Ended, Malformed, Reading, Scanner, Sink
from paceline.parsers.schemas import Schema
from paceline.parsers.values import QUOTES, Text, ValueReader, quoted

GEMMA_OPEN, GEMMA_CLOSE = "<|tool_call>", "<tool_call|>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
DSML = "<｜DSML｜"
DSML_CALLS_OPEN, DSML_CALLS_CLOSE = "<｜DSML｜function_calls>", "</｜DSML｜function_calls>"
DSML_INVOKE_OPEN, DSML_INVOKE_CLOSE = '<｜DSML｜invoke name="', "</｜DSML｜invoke>"
DSML_PARAMETER_OPEN, DSML_PARAMETER_CLOSE = '<｜DSML｜parameter name="', "</｜DSML｜parameter>"

_GEMMA_NAME = re.compile(r"[^\s{}<>]*")
_TAG_NAME = re.compile(r"[^<>\n]*")
_ATTRIBUTE = re.compile(r'[^"\n]*')
_ANYTHING = Schema([], None)


class Call:
    """Takes a call's name and the members of its arguments, in either order."""

    def __init__(self, scanner: Scanner, on_name: Callable[[str], Schema], on_arguments: Sink) -> None:
        self.scanner = scanner
        self.name = ""
        self.schema = _ANYTHING
        self.keys: set[str] = set()
        self._on_name = on_name
        self._on_arguments = on_arguments
        self._early = ["{"]

    def begin(self, name: str) -> None:
        if self.name or not name:
            raise Malformed
        self.name = name
        self.schema = self._on_name(name)
        self.write("".join(self._early))

    def write(self, text: str) -> None:
        (self._on_arguments if self.name else self._early.append)(text)

    def begin_member(self, key: str) -> Schema:
        self.write(f"{', ' if self.keys else ''}{quoted(key)}: ")
        self.keys.add(key)
        return self.schema.member(key)

    def values(self, *enders: str) -> ValueReader:
        return ValueReader(self.scanner, self.write, enders)


def _skip(scanner: Scanner, *tags: str) -> Reading[str]:
    """Consumes blanks and one of `tags`, or nothing at all."""
    start = scanner.position
    yield from scanner.blanks()
    try:
        return (yield from scanner.expect(*tags))
    except Ended:
        while (yield from scanner.peek()):  # the beginning of a tag is markup too
            scanner.take(1)
    except Malformed:
        scanner.rewind(start)
    return ""


def _next(scanner: Scanner, *tags: str) -> Reading[str]:
    yield from scanner.blanks()
    return (yield from scanner.expect(*tags))


def _precedes(scanner: Scanner, marker: str, *tags: str) -> Reading[bool]:
    """Whether one of `tags` follows the `marker` at the cursor, which stays where it is."""
    start = scanner.position
    scanner.take(len(marker))
    found = yield from _skip(scanner, *tags)
    scanner.rewind(start)
    return bool(found)


def _named(scanner: Scanner, name: re.Pattern[str], end: str) -> Reading[str]:
    text = yield from scanner.span(name)
    yield from scanner.expect(end)
    return text


def read_gemma(call: Call) -> Reading[None]:
    scanner = call.scanner
    yield from scanner.expect(GEMMA_OPEN)
    yield from _next(scanner, "call:")
    yield from scanner.blanks()
    name = yield from scanner.span(_GEMMA_NAME)
    opener = yield from _next(scanner, "{", GEMMA_CLOSE)
    call.begin(name)
    if opener == "{":
        yield from call.values(GEMMA_CLOSE).members(call.schema)
        yield from _skip(scanner, GEMMA_CLOSE, "}" + GEMMA_CLOSE)


def read_hermes(call: Call) -> Reading[None]:
    yield from call.scanner.expect(CALL_OPEN)
    yield from read_json(call)
    yield from _skip(call.scanner, CALL_CLOSE, "}\n" + CALL_CLOSE)


def read_json(call: Call) -> Reading[None]:
    """Reads `{"name": ..., "arguments": {...}}`."""
    scanner = call.scanner
    values = call.values(CALL_CLOSE)
    yield from _next(scanner, "{")
    seen: list[str] = []
    while (yield from values.has_more("}", first=not seen)):
        key = yield from values.key(_ANYTHING)
        key = "arguments" if key == "parameters" else key
        if key == "name":
            call.begin((yield from values.whole_string((yield from _next(scanner, *QUOTES)))))
        elif key == "arguments" and key not in seen:
            yield from _json_arguments(call, values)
        elif key in ("id", "type") and not call.schema.declares(key):
            yield from ValueReader(scanner, lambda _: None, ()).value(_ANYTHING)
        else:
            raise Malformed
        seen.append(key)
    if not call.name:
        raise Malformed


def _json_arguments(call: Call, values: ValueReader) -> Reading[None]:
    opener = yield from _next(call.scanner, "{", '"', "null")
    if opener == "{":
        yield from values.members(call.schema)
    elif opener == '"' and (encoded := (yield from values.whole_string(opener))):
        inner = Scanner(encoded, ended=True)  # JSON inside a string, as the OpenAI API has it
        yield from _next(inner, "{")
        yield from ValueReader(inner, call.write, ()).members(call.schema)


def read_qwen_xml(call: Call) -> Reading[None]:
    scanner = call.scanner
    wrapped = bool((yield from scanner.accept(CALL_OPEN)))
    yield from _next(scanner, FUNCTION_OPEN)
    name = yield from _named(scanner, _TAG_NAME, ">")
    tag = yield from _next(scanner, PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE, "{")
    call.begin(name.strip("\"' "))
    if tag == "{":
        yield from call.values(FUNCTION_CLOSE).members(call.schema)
        tag = yield from _next(scanner, FUNCTION_CLOSE, CALL_CLOSE)
    while tag == PARAMETER_OPEN:
        schema = call.begin_member((yield from _named(scanner, _TAG_NAME, ">")).strip("\"' "))
        on_own_lines = bool((yield from scanner.accept("\n")))
        if (yield from _container(call, schema, PARAMETER_CLOSE, FUNCTION_CLOSE, PARAMETER_OPEN)):
            yield from _skip(scanner, PARAMETER_CLOSE)
        else:
            text = Text.bare(call.write, schema)
            yield from _qwen_text(call, text.add, wrapped, on_own_lines)
            text.close()
        tag = yield from _next(scanner, PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE)
    if tag == FUNCTION_CLOSE:
        yield from _skip(scanner, CALL_CLOSE)


def _container(call: Call, schema: Schema, *enders: str) -> Reading[bool]:
    """Streams a list or an object, if that is what comes and it cannot be meant as a string."""
    if "string" in schema.types:
        return False
    yield from call.scanner.blanks()
    if found := bool((yield from call.scanner.sees("{", "["))):
        yield from call.values(*enders).value(schema)
    return found


def _qwen_text(call: Call, sink: Sink, wrapped: bool, on_own_lines: bool) -> Reading[None]:
    """Reads up to the tag after a value. Nothing is escaped, so a tag counts only if what follows it is markup too."""
    scanner = call.scanner
    markers = ("\n" + PARAMETER_CLOSE, PARAMETER_CLOSE, "\n" + FUNCTION_CLOSE, "\n" + PARAMETER_OPEN, FUNCTION_OPEN)
    quoting = 0  # calls that are open within the value, as in a file that documents them
    while True:
        marker = yield from scanner.until(markers, sink)
        start = scanner.position
        if marker == FUNCTION_OPEN:
            scanner.take(len(marker))
            yield from scanner.span(_TAG_NAME)
            quoting += bool((yield from scanner.sees(">\n" + PARAMETER_OPEN, ">\n" + FUNCTION_CLOSE)))
        elif quoting:
            quoting -= marker == "\n" + FUNCTION_CLOSE
        else:
            closed = yield from scanner.accept("\n" + PARAMETER_CLOSE, PARAMETER_CLOSE)
            end = scanner.position
            gap = yield from scanner.blanks()
            inline = on_own_lines and closed == PARAMETER_CLOSE and "\n" not in gap
            if not inline and (yield from _qwen_markup_follows(call, wrapped, bool(closed))):
                scanner.rewind(end)
                return
        scanner.rewind(start)
        sink(scanner.take(len(marker)))


def _qwen_markup_follows(call: Call, wrapped: bool, closed: bool) -> Reading[bool]:
    scanner = call.scanner
    tag = yield from scanner.accept(PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE)
    if tag == PARAMETER_OPEN:
        key = yield from scanner.span(_TAG_NAME)
        return closed or (call.schema.declares(key) and key not in call.keys)
    if tag == FUNCTION_CLOSE and (wrapped or not closed):
        try:
            yield from _next(scanner, CALL_CLOSE, CALL_OPEN, FUNCTION_OPEN)
        except Ended:
            return closed or not scanner.cut
        except Malformed:
            return False
    return bool(tag)


def read_dsml(call: Call) -> Reading[None]:
    scanner = call.scanner
    yield from scanner.accept(DSML_CALLS_OPEN)
    yield from _next(scanner, DSML_INVOKE_OPEN)
    call.begin((yield from _named(scanner, _ATTRIBUTE, '">')))
    closers = (DSML_INVOKE_CLOSE, DSML_CALLS_CLOSE)
    tag = yield from _next(scanner, DSML_PARAMETER_OPEN, "{", *closers)
    if tag == "{":
        yield from call.values(*closers).members(call.schema)
        tag = yield from _next(scanner, *closers)
    while tag == DSML_PARAMETER_OPEN:
        schema = call.begin_member((yield from _named(scanner, _ATTRIBUTE, '"')))
        attribute = yield from _next(scanner, 'string="true">', 'string="false">', ">")
        yield from _dsml_value(call, schema, is_string=attribute == 'string="true">')
        tag = yield from _next(scanner, DSML_PARAMETER_OPEN, *closers)
    if tag == DSML_INVOKE_CLOSE:
        yield from _skip(scanner, DSML_CALLS_CLOSE)


def _dsml_value(call: Call, schema: Schema, *, is_string: bool) -> Reading[None]:
    enders = (DSML_PARAMETER_CLOSE, "\n" + DSML_INVOKE_CLOSE, "\n" + DSML_PARAMETER_OPEN)
    if is_string or not (yield from _container(call, schema, *map(str.strip, enders))):
        text = (Text.marked if is_string else Text.bare)(call.write, schema)
        while (yield from call.scanner.until(enders, text.add)) == DSML_PARAMETER_CLOSE:
            if (yield from _precedes(call.scanner, DSML_PARAMETER_CLOSE, DSML, "</｜DSML｜")):
                break
            text.add(call.scanner.take(len(DSML_PARAMETER_CLOSE)))
        text.close()
    yield from _skip(call.scanner, DSML_PARAMETER_CLOSE)
