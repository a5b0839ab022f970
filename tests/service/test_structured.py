"""Formats, forced calls and the other rules for tokens, on a random model that would keep to none by itself."""

import enum
import json
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import jsonschema
import pydantic
import pytest
import transformers

from tests.support.servers import chat, metric, serving, text


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


WORD = {"type": "string", "maxLength": 6}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": -3, "maximum": 120}),
    {"type": "array", "items": {"enum": ["é", 2, None, [1]]}, "minItems": 2, "maxItems": 5},
    {"anyOf": [{"type": "null"}, record(ok={"type": "boolean"}), {"const": "</think>"}]},
    record(code={"type": "string", "pattern": "^[A-C]{2}-\\d{3}$"}, day={"type": "string", "format": "date"}),
    {"$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}, "$ref": "#/$defs/node"},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    {"oneOf": [record(kind={"const": "a"}, x=WORD), record(kind={"const": "b"})]},
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 5, "multipleOf": 0.25}),
    {"type": "object", "properties": {'a "b"': {"type": "boolean"}, "c": WORD}, "additionalProperties": False},
    {"type": "object", "additionalProperties": {"type": "array", "items": {"type": "string"}}},
]


@pytest.fixture(scope="module")
def client(llama, tmp_path_factory):
    """Its pool is short, so that answers are pre-empted."""
    with serving(llama, tmp_path_factory.mktemp("store"), "--kv-pool-size", "1MB", "--dtype", "float32") as client:
        yield client


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}


def test_200_samples_in_a_batch_are_valid_or_cut_short(client):
    def sample(schema):
        return chat(client, **formatted(schema), n=20, seed=1, temperature=1, max_tokens=120).json()["choices"]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(sample, SCHEMAS))
    whole = [
        (schema, one)
        for schema, own in zip(SCHEMAS, results, strict=True)
        for one in own
        if one["finish_reason"] != "length"
    ]
    for schema, choice in whole:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema, format_checker=jsonschema.FormatChecker())
    assert len(whole) >= 170
    assert metric(client, "num_preemptions_total") > 0


def test_a_stream_and_drafted_tokens_keep_to_the_format(client):
    rows = [{"name": "Petrel", "port": "Oban"}] * 6
    request = {"question": json.dumps(rows), **formatted({"const": rows}), "max_tokens": 300}
    before = metric(client, "spec_decode_num_accepted_tokens_total")
    chunks = [json.loads(line[6:]) for line in chat(client, **request, stream=True).text.split("\n\n")[:-2]]
    assert json.loads("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)) == rows
    assert metric(client, "spec_decode_num_accepted_tokens_total") > before


@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        ({"choice": ["yes", "yes/no", 'a "b"\n']}, 'yes|yes/no|a "b"\n'),
        ({"regex": r"\d{2}/[a-c]+?x"}, r"\d{2}/[a-c]+x"),
        ({"grammar": 'root ::= "(" ("a" | "b") ")"'}, r"\([ab]\)"),
        ({"grammar": 'start: "<" /[xy]{3}/'}, "<[xy]{3}"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_vllms_structured_outputs_on_both_routes(client, structured, pattern):
    options = {"structured_outputs": structured, "max_tokens": 99, "seed": 0, "temperature": 1}
    assert re.fullmatch(pattern, text(chat(client, **options)))
    completion = client.post("/v1/completions", json={"prompt": "Hi", **options}).json()
    assert re.fullmatch(pattern, completion["choices"][0]["text"])


def chain(depth, end):
    refs = [{"$ref": f"#/$defs/d{n}"} for n in range(depth + 1)]
    return {"$defs": {f"d{n}": {"anyOf": [refs[n + 1]]} for n in range(depth)} | {f"d{depth}": end}, **refs[0]}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (formatted({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (formatted({"$ref": "elsewhere.json"}), "elsewhere"),
        (formatted({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be used"),
        (formatted({"enum": [str(n) for n in range(60_000)]}), "too large"),
        (formatted(chain(4000, {"not": WORD})), "cannot be used"),
        (formatted(chain(9000, WORD)), "too large"),
        ({"structured_outputs": {"regex": "a?" * 20_000}}, "too large"),
        ({"structured_outputs": {"regex": "("}}, "cannot be used"),
        ({"structured_outputs": {"grammar": f'start: {"(" * 9000}"a"{")" * 9000}'}}, "cannot be"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"choice": ["a"]}, "allowed_token_ids": [1]}, "leave no token"),
        ({"logit_bias": {"99999": 1}}, "vocabulary"),
        ({"min_tokens": 9}, "min_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_kept_gets_a_400_that_says_why(client, options, said):
    answer = chat(client, **options)
    assert (answer.status_code, said in answer.json()["error"]["message"]) == (400, True), answer.text


def test_a_template_without_tools_refuses_them_unless_a_call_is_forced(client):
    tools = [{"type": "function", "function": {"name": f"f{n}", "parameters": SCHEMAS[n]}} for n in (0, 3)]
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes", "tool_calls": []}]
    free = chat(client, messages=[*history, history[0]], tools=tools, tool_choice="none").json()
    assert "tool_calls" not in free["choices"][0]["message"]
    refused = chat(client, tools=tools)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tools")
    for choice, names in (("required", {"f0", "f3"}), ({"type": "function", "function": {"name": "f3"}}, {"f3"})):
        forced = chat(client, tools=tools, tool_choice=choice, n=12, temperature=1, seed=0, max_tokens=99).json()
        assert {one["finish_reason"] for one in forced["choices"]} == {"tool_calls"}
        calls = [call["function"] for one in forced["choices"] for call in one["message"]["tool_calls"]]
        assert {call["name"] for call in calls} == names
        for call in calls:
            jsonschema.validate(json.loads(call["arguments"]), SCHEMAS[int(call["name"][1])])


def test_biases_allowed_tokens_bad_words_and_ends(client, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    a, b, q = tokenizer.convert_tokens_to_ids(["a", "b", "Q"])
    assert text(chat(client, logit_bias={str(a): 100})) == "a" * 8
    assert set(text(chat(client, allowed_token_ids=[a, b], temperature=2, seed=1, max_tokens=40))) == {"a", "b"}
    assert text(chat(client, logit_bias={str(q): 100, str(b): 50}, bad_words=["QQ"])) == "Qb" * 4
    for ending in ({"stop_token_ids": [a]}, {"stop": "a"}):
        assert text(chat(client, logit_bias={str(a): 100}, **ending)) == ""
    assert text(chat(client, logit_bias={"1": 100, str(b): 50}, min_tokens=3)) == "bbb"
    assert text(chat(client, logit_bias={str(b): 50}, min_tokens=3, stop="b")) == "bbb"
    assert text(chat(client, min_p=1, temperature=2)) == text(chat(client))


def test_tokenize_is_the_templates_and_a_final_message_can_be_continued(client, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    messages = [{"role": "user", "content": "Days?"}, {"role": "assistant", "content": "Monday, Tues"}]
    for generation, continued in ((True, False), (False, False), (False, True)):
        options = {"add_generation_prompt": generation, "continue_final_message": continued}
        expected = tokenizer.apply_chat_template(messages, **options)["input_ids"]
        assert client.post("/tokenize", json={"messages": messages, **options}).json()["tokens"] == expected
        completion = client.post("/v1/completions", json={"prompt": expected, "max_tokens": 8, "temperature": 0})
        assert text(chat(client, messages=messages, **options)) == completion.json()["choices"][0]["text"]
    assert client.post("/detokenize", json={"tokens": expected}).json()["prompt"] == tokenizer.decode(expected)
    assert client.post("/tokenize", json={"prompt": "a " * 5000}).json()["count"] == len(tokenizer.encode("a " * 5000))
    assert client.get(f"/v1/models/{llama}").json() == client.get("/v1/models").json()["data"][0]
    assert client.get("/v1/models/other").status_code == 404


def test_half_a_surrogate_pair_becomes_a_replacement_character(client):
    sent = json.dumps({"prompt": "\ud83d 🙂 \\ud83d \ude42"})
    tokens = client.post("/tokenize", content=sent, headers={"Content-Type": "application/json"}).json()["tokens"]
    assert client.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "\ufffd 🙂 \\ud83d \ufffd"


def test_what_has_no_effect_is_warned_of(client):
    assert chat(client, user="me", store=False).json()["blend"]["warnings"] == []
    idle = {"blend": {"mode": "full", "ratio": 0.1}, "length_penalty": 2, "reasoning_effort": "high", "retrieve": {}}
    warnings = " ".join(chat(client, **idle).json()["blend"]["warnings"])
    assert all(name in warnings for name in ("blend.ratio", "length_penalty", "reasoning_effort", "Nothing in"))


class Deck(enum.Enum):
    UPPER, LOWER = "upper", "lower"


class Booking(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    key: pydantic.UUID4
    file: Annotated[Path, pydantic.Field(json_schema_extra={"maxLength": 4})]
    secret: Annotated[pydantic.SecretStr, pydantic.Field(max_length=4)]
    price: Annotated[Decimal, pydantic.Field(ge=0, le=9, json_schema_extra={"multipleOf": 1})]
    seats: dict[Deck, bool]
    pattern: bool


def test_an_ordinary_pydantic_model_is_followed_and_unknown_formats_are_named(client):
    answer = chat(client, **formatted(Booking.model_json_schema()), max_tokens=200).json()
    assert Booking.model_validate_json(answer["choices"][0]["message"]["content"]).key.version == 4
    assert answer["blend"]["warnings"] == ["In the schema, these could not all be enforced: format."]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}},
        {"type": "object", "propertyNames": {"pattern": "^a+$"}, "additionalProperties": {"type": "integer"}},
        {"type": "string", "format": "email", "pattern": "^(?!\\.)[a-z.]+@[a-z]+$"},
    ],
)
def test_zods_records_and_addresses_are_taken(client, schema):
    assert chat(client, **formatted(schema)).status_code == 200


def test_a_tool_loses_only_the_pattern_that_cannot_be_enforced_and_its_history_stays(client):
    parameters = record(berth=WORD | {"pattern": "^(?!B0)B[0-9]{2}$"}, nights={"enum": [1, 2]})
    tools = [{"type": "function", "function": {"name": "book", "parameters": parameters}}]
    broken = {"id": "c", "function": {"name": "book", "arguments": '{"berth": "Pet'}}
    messages = [
        {"role": "user", "content": "Book it."},
        {"role": "assistant", "tool_calls": [broken]},
        {"role": "tool", "tool_call_id": "c", "content": "Those arguments could not be read."},
    ]
    answer = chat(client, messages=messages, tools=tools, tool_choice="required", max_tokens=99).json()
    arguments = json.loads(answer["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])
    jsonschema.validate(arguments, record(berth=WORD, nights={"enum": [1, 2]}))
    assert answer["blend"]["warnings"] == ["In the parameters of 'book', these could not all be enforced: pattern."]
    tokens = client.post("/tokenize", json={"messages": messages}).json()["tokens"]
    prompt = client.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert re.search("Pet.*could not be read", prompt, re.DOTALL)
