"""What is found by rendering a template, and what a request then makes of it."""

import json
import random
import re
from dataclasses import replace

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.templates import SCHEMA, TOOLS, conversation, faults, prompt_of
from blender.engine.restrictions import RulesCompiler
from blender.settings import Rules
from blender.tokenizer.template_habits import EFFORTS, THINK_TAGS, CallFrame
from blender.tokenizer.tokenizer import Tokenizer
from service.answers.grammars import GrammarWriter
from service.answers.parsing import Parsing
from service.answers.tool_calls import Calling, parser_for
from service.errors import RequestError
from service.http.queries.tools import offer_of
from service.http.schemas.chat_request import ChatRequest
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.keys import Scope
from tests.service.test_call_forms import FUNCTIONS, calling, pieces, walk
from tests.support import templates, tiny
from tests.support.servers import chat, serving
from tests.support.templates import tokenizer_with

GRANITE = "ibm-granite/granite-3.3-2b-instruct"
NAMED = ("HERMES", "OWN_SYSTEM", "ONE_TURN", "ALTERNATING", "ONE_CALL", "DESCRIBING", "NOT_NULLING")
ALL = {name: getattr(templates, name) for name in NAMED} | templates.LEARNED


@pytest.mark.parametrize("name", ALL)
def test_an_agents_conversations_keep_all_and_end_open_and_calls_parse_back(name):
    tokenizer = tokenizer_with(ALL[name])
    assert isinstance(tokenizer.call_form, CallFrame if name in templates.LEARNED else str)
    assert list(faults(tokenizer)) == []


def test_the_check_finds_a_closed_turn():
    closing = templates.HERMES.replace("if add_generation_prompt", "if messages[-1].role == 'user'")
    assert "a call: the prompt does not end in an open turn" in faults(tokenizer_with(closing))


def test_text_that_a_template_would_put_after_the_results_stands_before_its_call():
    prompt = prompt_of(tokenizer_with(templates.ONE_TURN), conversation("user text+call result"))
    call = '<|tool_call>call:edit_file{"path": "Word1x0"}<tool_call|>'
    assert prompt.endswith(f"<|im_start|>assistant\nWord1x.{call}<result>Word2x.</result>")


def test_calls_without_a_result_stay_and_a_result_follows_its_own_call():
    question, answer, result = conversation("user text+call+call+call result")
    second = replace(result, extras={"tool_call_id": "call_1_1"})
    prompt = prompt_of(tokenizer_with(templates.ONE_CALL), [question, answer, second])
    assert re.findall(r"Word\dx[\d.]", prompt) == ["Word0x.", "Word1x.", "Word1x0", "Word1x2", "Word1x1", "Word2x."]


def test_a_learned_form_in_json_is_also_read_as_a_python_dict():
    form = tokenizer_with(templates.LEARNED["a list"]).call_form
    written = [{"id": "a", "tool": "get", "with": {"n": number}} for number in (1, 2)]
    spoken, calls = parser_for(calling(form)).add(f"<do>{written}</do>", final=True)
    assert (spoken, [call.arguments for call in calls]) == ("", ['{"n": 1}', '{"n": 2}'])


def test_roles_are_made_to_alternate_only_for_a_template_that_demands_it():
    messages = conversation("user user call result user")
    strict = prompt_of(tokenizer_with(templates.ALTERNATING), messages)
    assert "user\nWord0x.\n\nWord1x.<" in strict
    assert "Word3x.<|im_end|>\n<|im_start|>assistant\nOK<|im_end|>\n<|im_start|>user\nWord4x." in strict
    assert prompt_of(tokenizer_with(templates.HERMES), messages).count("<|im_start|>user") == 3


@pytest.mark.parametrize("name", templates.LEARNED)
def test_what_the_grammar_of_a_learned_form_allows_is_read_as_valid_calls(name):
    tokenizer, chance = tokenizer_with(templates.LEARNED[name], "<do>", "</do>"), random.Random(0)
    writer = GrammarWriter(compiler := RulesCompiler(tokenizer, tokenizer.size, {1}), [])
    wanted = calling(tokenizer.call_form)
    restriction = compiler.restrict(Rules(writer.finish(writer.calls(wanted, FUNCTIONS), None)))
    for _ in range(5):
        spoken, calls = parser_for(wanted).add(walk(tokenizer, restriction.fork(), chance), final=True)
        assert (spoken, bool(calls)) == ("", True)
        assert {call.arguments for call in calls} <= {'{"n": 1}', '{"n": 2}'}


@pytest.mark.parametrize(("template", "said"), [(tiny.TEMPLATE, "no place"), (templates.UNREADABLE, "cannot be read")])
def test_tools_that_cannot_be_offered_are_refused(template, said):
    body = ChatRequest(messages=[{"role": "user", "content": "Hi"}], tools=TOOLS)
    with pytest.raises(RequestError, match=said):
        offer_of(body, tokenizer_with(template).tool_habits)


def test_so_are_tools_that_a_template_drops_for_these_messages():
    tokenizer = tokenizer_with(templates.HERMES.replace("if tools", "if tools and messages[0].role != 'system'"))
    with pytest.raises(RequestError, match="leaves out 'edit_file'"):
        prompt_of(tokenizer, conversation("system user"))


def test_an_earlier_call_that_the_template_leaves_out_has_the_models_tag_and_a_users_stays_text():
    tokenizer = tokenizer_with(templates.OWN_SYSTEM, "<|tool_call|>")
    call = {"function": {"name": "f", "arguments": {"a": "<|tool_call|>"}}}
    messages = [Message("user", "<|tool_call|>"), Message("assistant", "", extras={"tool_calls": [call]})]
    tokens = PromptBuilder(tokenizer, 999).chat(messages, Scope()).prompt.tokens
    assert f"assistant\n<|tool_call|>[{json.dumps(call['function'])}]" in tokenizer.decode(tokens, controls=True)
    assert tokens.count(tokenizer.added["<|tool_call|>"]) == 1


def test_a_templates_own_names_are_used_and_its_instructions_outlast_a_system_message(llama, tmp_path):
    system = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    with serving(llama, tmp_path, "--chat-template", templates.OWN_SYSTEM) as client:

        def prompt(**body):
            return tiny.make_tokenizer().decode(client.post("/tokenize", json=body).json()["tokens"])

        assert "Flint. Think in" in prompt(messages=system[1:], chat_template_kwargs={"enable_thinking": True})
        assert "brief.\n\nThink in <think></think>, then reply" in prompt(messages=system, reasoning_effort="low")
        assert "brief.<|im_end|>" in prompt(messages=system)
        offered = prompt(messages=system, tools=TOOLS[1:])
        assert "brief.\n\nCall with <|tool_call|> and a list.<|im_end|>\n<|im_start|>tools\n[" in offered
        answer = chat(client, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False, max_tokens=99).json()
        assert answer["choices"][0]["message"]["tool_calls"][0]["function"] == {"name": "list_files", "arguments": "{}"}
        warnings = chat(client, tools=TOOLS[1:], reasoning_effort="high").json()["blend"]["warnings"]
        assert "does not ask for thinking" in warnings[0]
    assert tokenizer_with(templates.OWN_SYSTEM).thinking_habits.answer_tags == ("<reply>", "</reply>")


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("possible", "<think>Hm</think>\n<r>A <r>b</r> c</r>\n", "A <r>b</r> c"),
        (None, "<think>In <r> tags</think><r>Yes</r>", "<think>In <r> tags</think>Yes"),
        ("possible", "<r>Cut sh</", "Cut sh</"),
        ("possible", "Write <r>so</r>", "Write <r>so</r>"),
    ],
)
@given(data=st.data())
def test_the_tags_around_an_answer_are_taken_off(thinking, text, expected, data):
    parser = Parsing(thinking=thinking, answer_tags=("<r>", "</r>")).parser(THINK_TAGS)
    steps = [*map(parser.add, pieces(text, data)), parser.add("", final=True)]
    assert "".join(said for _, said, _ in steps) == expected


def refusing_all_but(*known):
    return f"{{% if reasoning_effort is defined and reasoning_effort not in {known} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"  # noqa: E501


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (refusing_all_but("low", "medium", "xhigh"), "low low low medium xhigh xhigh xhigh"),
        (refusing_all_but("none", "high"), "none none high high high high high"),
        ("Effort: {{ reasoning_effort }}", "low low low medium high high high"),
        ("{{ reasoning_effort if reasoning_effort in ('low', 'high') else 'max' }} ", "low low low high high max max"),
        ("{{ 'Go deep.' if reasoning_effort == 'max' }}", " ".join(EFFORTS)),
    ],
    ids=["refusing", "on or off", "printing", "with a default", "with one level"],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(start, expected):
    habits = tokenizer_with(start + tiny.TEMPLATE).thinking_habits
    assert list(map(habits.nearest_effort, EFFORTS)) == expected.split()


def save_with_pattern(folder, model_type, *, is_tekken):
    """A vocabulary as large as Mistral's, with Llama 3's pattern."""
    specials = [f"<SPECIAL_{number}>" for number in range(1000)]
    specials[3] = "[INST]" if is_tekken else specials[3]
    pieces = [*specials, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "'T", "Th", "12"]
    pieces += [f"unused{number}" for number in range(100_000)]
    merges = [("'", "T"), ("T", "h"), ("1", "2")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    words = tokenizers.Regex(r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s+")
    steps = tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence([steps.Split(words, "isolated"), steps.ByteLevel(False, use_regex=False)])
    backend.add_special_tokens(specials)
    source = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny.TEMPLATE)
    source.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "transformers_version": "4.50.0"}))


@pytest.mark.slow
@pytest.mark.parametrize("is_tekken", [True, False])
def test_tekkens_pattern_is_mended_as_transformers_mends_it_and_no_other(tmp_path, is_tekken):
    save_with_pattern(tmp_path, "mistral3", is_tekken=is_tekken)
    text, load = "'The 12 ferries", transformers.AutoTokenizer.from_pretrained
    stock = {fix: load(tmp_path, fix_mistral_regex=fix).encode(text, add_special_tokens=False) for fix in (True, False)}
    assert stock[True] != stock[False]
    assert Tokenizer(str(tmp_path)).encode(text).ids == stock[is_tekken]


@pytest.mark.slow
def test_granites_prompts_are_transformers_and_its_calls_are_read():
    tokenizer, stock = Tokenizer(GRANITE), transformers.AutoTokenizer.from_pretrained(GRANITE)
    assert list(faults(tokenizer)) == []
    asking = [{"role": "user", "content": "Hi"}]
    tokens = PromptBuilder(tokenizer, 9999).chat([Message("user", "Hi")], Scope(), tools=TOOLS).prompt.tokens
    assert list(tokens) == stock.apply_chat_template(asking, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    habits = tokenizer.thinking_habits
    assert (habits.switch, habits.answer_tags) == ("thinking", ("<response>", "</response>"))
    assert "respond only with <|tool_call|>" in prompt_of(tokenizer, conversation("system user"))

    wanted = Calling(tokenizer.call_form, {"edit_file": SCHEMA}, parallel=True)
    written = stock.encode('<|tool_call|>[{"name": "edit_file", "arguments": {"line": 7}}]')
    text = "".join(map(tokenizer.detokenizer(tags=wanted.tags).add, written))
    assert [call.arguments for call in parser_for(wanted).add(text, final=True)[1]] == ['{"line": 7}']
