"""Each form of tool call and the thinking block: what the grammars allow must be what the parsers read."""

import copy
import itertools
import json
import random

import jsonschema
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blender.engine.restrictions import RulesCompiler
from blender.settings import Rules
from blender.tokenizer.template_habits import TAGS_OF, THINK_TAGS, think_tags
from blender.tokenizer.tokenizer import Tokenizer
from service.answers.call_syntax import read_gemma, read_qwen_xml
from service.answers.grammars import Function, GrammarWriter, json_format
from service.answers.harmony import HarmonyParser
from service.answers.parsing import Parsing
from service.answers.reasoning import ReasoningParser
from service.answers.tool_calls import Calling, parser_for
from tests.support import tiny

SCHEMA = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
FORMAT = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}},
    "required": ["name"],
    "additionalProperties": False,
}
FUNCTIONS = [Function("get", SCHEMA, True), Function("get_all", SCHEMA, False)]
ALL_TAGS = sorted({*THINK_TAGS[:2], *itertools.chain(*TAGS_OF.values())})
CALL = '{"name": "get", "parameters": {"n": 1}}'
XML = "<tool_call>\n<function=get>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"
LISTED = '{"name": "get", "arguments": {"n": 1}}'
DICT = repr(json.loads(LISTED))


def calling(form, **options):
    return Calling(form, {function.name: function.parameters for function in FUNCTIONS}, parallel=True, **options)


def pieces(text, data):
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    return [text[a:b] for a, b in itertools.pairwise(edges)]


@pytest.mark.parametrize(
    ("form", "text", "spoken", "count"),
    [
        ("hermes", f"So. <tool_call>\n{DICT}\n</tool_call><tool_call>{LISTED}</tool_call>", "So.", 2),
        ("hermes", '<tool_call>{"name": "get", "arguments": {\'n\': 1}}', "", 1),
        ("hermes", f"<tool_call>{DICT[:-1]}</tool_call> Done.", None, 0),
        ("hermes", f"<tool_call>{DICT.replace('1', 'len([0])')}</tool_call>", None, 0),
        ("hermes", f"<tool_call>{DICT.replace('1', '{1}')}</tool_call>", None, 0),
        ("hermes", r'<tool_call>{"name": "get", "arguments": {"n": "C:\data\new"}}</tool_call>', None, 0),
        ("hermes", DICT, None, 0),
        ("granite", f"<|tool_call|>[{DICT}]", "", 1),
        ("mistral", "[TOOL_CALLS]get[ARGS]{'n': 1}", "", 1),
        ("llama", CALL, "", 1),
        ("llama", f" <|python_tag|>{CALL}; {CALL}\n", "", 2),
        ("llama", '{"name": "Ann", "parameters": {}}', None, 0),
        ("llama", '{"name": "get"}', None, 0),
        ("llama", f"Try {CALL}", None, 0),
        ("llama", CALL[:-1], None, 0),
        ("mistral-list", f"Well. [TOOL_CALLS] [{LISTED}, {LISTED}]", "Well.", 2),
        ("mistral", '[TOOL_CALLS]get[ARGS]{"n": 1}[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}', "", 2),
        ("mistral", "[TOOL_CALLS]get[ARGS]{broken", None, 0),
        ("mistral", "a [TOOL b ", None, 0),
        ("granite", f"So. <|tool_call|>[{LISTED}, {CALL}]", "So.", 2),
        ("granite", f"<tool_call>[{LISTED}]\nDone.", "Done.", 1),
        ("granite", f" [{LISTED}]", "", 1),
        ("granite", '[{"name": "Ann"}]', None, 0),
        ("granite", f"<|tool_call|>[{LISTED}", None, 0),
        ("granite", "[1] is <|tool", None, 0),
        ("qwen-xml", f"So.\n\n{XML}\n{XML}", "So.", 2),
        ("qwen-xml", f"<tool_call>\n{LISTED}\n</tool_call>", "", 1),
        ("qwen-xml", XML.replace("</parameter>", ""), None, 0),
        ("gemma", 'So.<|tool_call>call:get{n:1}<tool_call|><|tool_call>call:get{"n": 1}<tool_call|>', "So.", 2),
        ("gemma", "<|tool_call>call:get{n:one}<tool_call|>", None, 0),
    ],
)
@given(data=st.data())
def test_calls_are_read_wherever_tokens_end(form, text, spoken, count, data):
    parser = parser_for(calling(form))
    steps = [*map(parser.add, pieces(text, data)), parser.add("", final=True)]
    assert "".join(said for said, _ in steps) == (text if spoken is None else spoken)
    assert [(call.name, call.arguments) for _, calls in steps for call in calls] == [("get", '{"n": 1}')] * count


@given(data=st.data())
def test_a_call_that_is_written_as_a_python_dict_keeps_its_values(data):
    arguments = {"text": 'It\'s "}</tool_call>"\n\\', "version": "3.10", "on": True, "or": None, "deep": [{"n": -2.5}]}
    parser, text = parser_for(calling("hermes")), f"<tool_call>{ {'name': 'get', 'arguments': arguments} }</tool_call>"
    spoken, calls = zip(*map(parser.add, pieces(text, data)), parser.add("", final=True), strict=True)
    assert "".join(spoken) == ""
    assert [call.arguments for call in itertools.chain(*calls)] == [json.dumps(arguments)]


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("possible", "\n<think>\nHm,\n\nso </ok>\n</think>\n\nYes <think>", ("Hm,\n\nso </ok>", "Yes <think>")),
        ("possible", " <thin air> </think>", ("", " <thin air> </think>")),
        ("possible", "<think>cut sh</", ("cut sh</", "")),
        ("begun", "\nHm</think>Yes", ("Hm", "Yes")),
        (None, "<think>a</think>", ("", "<think>a</think>")),
    ],
)
@given(data=st.data())
def test_so_is_a_thinking_block(thinking, text, expected, data):
    parser = ReasoningParser(thinking)
    steps = [*map(parser.add, pieces(text, data)), parser.add("", final=True)]
    assert tuple(map("".join, zip(*steps, strict=True))) == expected


@pytest.mark.parametrize("text", ["[THINK]Hm[/THINK]Yes", "<|channel>thought\nHm\n<channel|>Yes"])
@given(data=st.data())
def test_so_is_one_in_a_templates_own_tags(text, data):
    parser = ReasoningParser("possible", think_tags(text))
    steps = [*map(parser.add, pieces(text, data)), parser.add("", final=True)]
    assert tuple(map("".join, zip(*steps, strict=True))) == ("Hm", "Yes")


def test_values_that_are_not_json_keep_their_types_and_their_text():
    wanted = {"zip": "007", "code": "a,b:{\n  1\n}\n", "on": True, "n": 2.5, "or": None, "deep": {"k": ["x", 1]}}
    properties = {
        "zip": {"type": "string"},
        "code": {"type": "string"},
        "or": {"anyOf": [{"type": ["string", "null"]}]},
    }
    spelled = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in wanted.items()}
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in spelled.items())
    assert (
        read_qwen_xml(f"\n<function=f>\n{body}</function>\n", {"f": {"properties": properties}})["arguments"] == wanted
    )
    call = "call:f{zip:'007',code:'a,b:{\n  1\n}\n',on:true,n:2.5,or:null,deep:{k:['x',1]}}"
    assert read_gemma(call.replace("'", '<|"|>')) == {"name": "f", "arguments": wanted}


def arguments_of(body, **schema):
    return read_qwen_xml(f"<function=f>\n{body}\n</function>", {"f": schema})["arguments"]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Text"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/Loop"}]}, "7", "7"),
        ({"enum": ["3.9", "3.10"]}, "3.9", "3.9"),
        ({"enum": [1, "auto"]}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "number"}, "3.10", 3.1),
        ({}, "3.10", "3.10"),
        ({}, "7", 7),
        ({}, "NaN", "NaN"),
        ({"$ref": "#/nowhere/0"}, "1e3", "1e3"),
    ],
)
def test_a_bare_value_gets_the_type_of_its_schema(schema, text, value):
    named = {"Text": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Text"}]}}
    found = arguments_of(f"<parameter=a>\n{text}\n</parameter>", properties={"a": schema}, **{"$defs": named})
    assert json.dumps(found) == json.dumps({"a": value})


def test_a_missing_closing_tag_does_not_fuse_two_arguments():
    body, text = "<parameter=a>\nOne\n<parameter=b>\nTwo\n</parameter>", {"type": "string"}
    assert arguments_of(body, properties={"a": text, "b": text}) == {"a": "One", "b": "Two"}
    with pytest.raises(ValueError, match="where a value ends"):
        arguments_of(body, properties={"a": text})
    quoting = "Write <parameter=b>1</parameter> there"
    assert arguments_of(f"<parameter=a>{quoting}</parameter>", properties={"a": text, "b": text}) == {"a": quoting}


@pytest.mark.parametrize(
    ("text", "expected", "count"),
    [
        (f"<think>\nHm.\n{XML}", ("Hm.", ""), 1),
        (f"<think>Hm.\n{XML}\n{XML}\n</think>\n\n", ("Hm.", ""), 2),
        (f"<think>{XML} No.\n{XML}", (f"{XML} No.", ""), 1),
        (f"<think>Hm. {XML} Or", (f"Hm. {XML} Or", ""), 0),
        (f"<think>Hm. {XML}</think>Yes", (f"Hm. {XML}", "Yes"), 0),
        (f"<think>Hm. {XML}</think>{XML}", (f"Hm. {XML}", ""), 1),
    ],
    ids=["unclosed", "closed", "after a draft", "cut short", "before an answer", "repeated"],
)
@given(data=st.data())
def test_calls_that_end_the_thinking_count_if_no_answer_follows(text, expected, count, data):
    parser = Parsing(calling("qwen-xml"), "possible").parser(THINK_TAGS)
    reasoning, spoken, calls = zip(*map(parser.add, pieces(text, data)), parser.add("", final=True), strict=True)
    assert ("".join(reasoning), "".join(spoken)) == expected
    assert [call.arguments for call in itertools.chain(*calls)] == ['{"n": 1}'] * count
    assert parser.count == count


THOUGHT = "<|channel|>analysis<|message|>Hm <|e<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "expected", "count"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Yes <", ("Hm <|e", "Yes <"), 0),
        (f'{THOUGHT}<|channel|>commentary to=functions.get <|constrain|>json<|message|>{{"n":1}}', ("Hm <|e", ""), 1),
        (' to=functions.get<|channel|>commentary json<|message|>{"n": 1}', ("", ""), 1),
        ("<|channel|>commentary to=functions.get<|message|>{broken", ("", "{broken"), 0),
        (f"{THOUGHT}<|channel|>fin", ("Hm <|e", ""), 0),
        ("No header.", ("", "No header."), 0),
    ],
)
@given(data=st.data())
def test_channels_are_read_wherever_tokens_end(text, expected, count, data):
    parser = HarmonyParser()
    reasoning, spoken, calls = zip(*map(parser.add, pieces(text, data)), parser.add("", final=True), strict=True)
    assert ("".join(reasoning), "".join(spoken)) == expected
    assert [(call.name, call.arguments) for call in itertools.chain(*calls)] == [("get", '{"n": 1}')] * count


@pytest.fixture(scope="module", params=["tags as tokens", "tags as text"])
def tokenizer(request, tmp_path_factory):
    source, folder = copy.deepcopy(tiny.make_tokenizer()), tmp_path_factory.mktemp("tokenizer")
    source.add_tokens(ALL_TAGS if request.param == "tags as tokens" else [], special_tokens=True)
    source.save_pretrained(folder)
    return Tokenizer(str(folder))


def walk(tokenizer, restriction, chance):
    """A random answer that likes to write tags, as their tokens and spelled out, and to end."""
    tokens, wish = [], []
    while 1 not in tokens:
        restriction.apply(logits := torch.zeros(tokenizer.size), tokens)
        if not wish:
            wish = tokenizer.encode(chance.choice([*ALL_TAGS, *"{{{{{{]", " a"]), controls=chance.random() < 0.5).ids
            wish = [1] if chance.random() < 0.15 else wish
        if logits[token := wish.pop(0)] < 0:
            token, wish = chance.choice((logits == 0).nonzero()[:, 0].tolist()), []
        tokens.append(token)
    return tokenizer.decode(tokens[:-1], controls=True)


@pytest.mark.parametrize(
    ("form", "choice"),
    [
        *itertools.product(
            ["hermes", "gemma", "granite", "llama", "mistral-list", "mistral"], ["required", "auto", "or a format"]
        ),
        ("bare", "required"),
    ],
)
@pytest.mark.parametrize("thinking", [None, "possible", "begun"])
def test_whatever_a_grammar_allows_is_read_as_valid_calls_or_as_the_answer(tokenizer, form, choice, thinking):
    writer = GrammarWriter(rules_compiler := RulesCompiler(tokenizer, tokenizer.size, {1}), [])
    expression = (writer.text_or_calls if choice == "auto" else writer.calls)(calling(form), FUNCTIONS)
    if choice == "or a format":
        expression += f" | {writer.format(json_format(FORMAT))}"
    restriction, chance, kinds = (
        rules_compiler.restrict(Rules(writer.finish(expression, thinking))),
        random.Random(0),
        set(),
    )
    for _ in range(20):
        _, text = ReasoningParser(thinking).add(walk(tokenizer, restriction.fork(), chance), final=True)
        spoken, calls = parser_for(calling(form, is_strict=True)).add(text, final=True)
        kinds.add(bool(calls))
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMA)
        if choice != "auto" and calls:
            assert not spoken
        elif choice != "auto":
            jsonschema.validate(json.loads(spoken), FORMAT)
    assert kinds == ({True} if choice == "required" else {True, False})


def test_whatever_the_grammar_of_channels_allows_is_a_valid_call_or_the_format(tokenizer):
    writer, chance = GrammarWriter(compiler := RulesCompiler(tokenizer, tokenizer.size, {1}), []), random.Random(0)
    grammar = writer.finish(writer.channels(FUNCTIONS, text=writer.format(json_format(FORMAT))), None)
    restriction, kinds = compiler.restrict(Rules(grammar)), set()
    for _ in range(20):
        _, spoken, calls = HarmonyParser().add(walk(tokenizer, restriction.fork(), chance), final=True)
        kinds.add(len(calls))
        jsonschema.validate(json.loads(calls[0].arguments if calls else spoken), SCHEMA if calls else FORMAT)
    assert kinds == {0, 1}


@pytest.mark.parametrize("text", [CALL, '{"name": "get"}', '{"name": "gets"}'])
def test_a_bare_call_and_a_format_that_start_alike_can_both_be_written(tokenizer, text):
    writer = GrammarWriter(rules_compiler := RulesCompiler(tokenizer, tokenizer.size, {1}), [])
    grammar = writer.finish(f"{writer.calls(calling('llama'), FUNCTIONS)} | {writer.format(json_format(FORMAT))}", None)
    rules_compiler.restrict(Rules(grammar)).apply(logits := torch.zeros(tokenizer.size), tokenizer.encode(text).ids)
    assert (logits == 0).nonzero().tolist() == [[1]]
