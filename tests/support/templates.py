"""Small chat templates, each with some habits of published ones, and tokenizers that have them."""

import copy
import functools
import tempfile

from blender.tokenizer.tokenizer import Tokenizer
from tests.support import tiny

_OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


def with_calls(call, before="", between="", after=""):
    """`call` writes one, from its function `f` and its id `c.id`."""
    return (
        _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}" + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% if not loop.last %}" + between
        + "{% endif %}{% endfor %}" + after + "{% endif %}<|im_end|>\n{% endfor %}" + _OPEN
    )  # fmt: skip


def _each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


_BARE = "{{ v if v is string else v | tojson }}"
HERMES = with_calls("<tool_call>{{ f | tojson }}</tool_call>")
LEARNED = {
    "a list": with_calls(
        '{"id": "{{ c.id }}", "tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}', "<do>[", ", ", "]</do>"
    ),
    "json": with_calls(
        "<call>{{ f.name }}:{{ loop.index0 }}<with>{{ f.arguments | tojson }}</call>", "<do>", "", "</do>"
    ),
    "json as text": with_calls("<do>{{ f.name }}\n```\n{{ '' + f.arguments }}\n```</do>", between="\n"),
    "pairs": with_calls("<do>{{ f.name }}" + _each_argument("<k>{{ k }}</k>\n<v>" + _BARE + "</v>") + "</do>"),
    "attributes": with_calls(
        '<call name="{{ f.name }}">\n'
        + _each_argument('<put name="{{ k }}" string="{{ (v is string) | tojson }}">' + _BARE + "</put>\n")
        + "</call>",
        "<do>\n",
        "\n",
        "\n</do>",
    ),
    "python": with_calls(
        "{{ f.name }}(" + _each_argument("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")",
        "<do>[",
        ", ",
        "]</do>",
    ),
    "cdata": with_calls(
        "<do>{{ f.name }}"
        + _each_argument("<k>{{ k }}</k><v>{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}</v>")
        + "</do>"
    ),
}
UNREADABLE = with_calls("Now {{ f.name }} with {{ f.arguments | tojson }}")

OWN_SYSTEM = (
    "<|im_start|>system\n{% if messages[0].role == 'system' %}{{ messages[0].content }}{% else %}"
    "{{ strftime_now('%Y') }}. You are Flint."
    "{% if available_tools %} Call with <|tool_call|> and a list.{% elif thinking %} Think in <think></think>, then "
    "reply in <reply></reply>.{% else %} Chat.{% endif %}{% endif %}<|im_end|>\n"
    "{% if available_tools %}<|im_start|>tools\n{{ available_tools | tojson }}<|im_end|>\n{% endif %}"
    + tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system' or m is not sameas messages[0]")
)
ONE_TURN = (
    _TOOLS + "{% for m in messages %}{% if m.role == 'tool' %}{% elif m.tool_calls %}"
    "{% if loop.previtem.role != 'tool' %}<|im_start|>assistant\n{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ c.function.arguments | tojson }}<tool_call|>"
    "{% endfor %}{% for r in messages if r.tool_call_id in m.tool_calls | map(attribute='id') | list %}"
    "<result>{{ r.content }}</result>{% endfor %}{% if m.content %}{{ m.content }}<|im_end|>\n{% endif %}"
    "{% else %}{% if m.role != 'assistant' or loop.previtem.role != 'tool' %}<|im_start|>{{ m.role }}\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}{% if messages[-1].role != 'tool' %}" + _OPEN + "{% endif %}"
)
ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) or not m.content %}{{ raise_exception('Alternate') }}"
    "{% endif %}{% endfor %}" + HERMES
)
ONE_CALL = (
    "{% for m in messages if m.tool_calls and m.tool_calls[1] %}{{ raise_exception('One') }}{% endfor %}" + HERMES
)
DESCRIBING = "{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}" + HERMES
NOT_NULLING = (
    "{% for t in tools or [] if t.function.parameters %}{% for p in t.function.parameters.properties.values() %}"
    "{{ raise_exception('No such type') if 'null' in p.type }}{% endfor %}{% endfor %}" + HERMES
)


@functools.cache
def tokenizer_with(template, *tags):
    source = copy.deepcopy(tiny.make_tokenizer())
    source.add_tokens(list(tags), special_tokens=True)
    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(folder)
        return Tokenizer(folder, chat_template=template)
