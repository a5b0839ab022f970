"""`kvblend ask`."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Annotated, Any, Literal

import typer

from service.cli import options
from service.cli.options import option, printable
from storage.errors import UserError

Json = dict[str, Any]


def ask(
    question: Annotated[str, typer.Argument(help="It is also the search text.")],
    *,
    collection: Annotated[str, option("--collection", "The collection to search.")] = "default",
    url: Annotated[str, option("--url", "The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, option("--api-key", "The server's API key.")] = None,
    top_k: Annotated[int, option("--top-k", "How many segments to retrieve.", min=1)] = 8,
    mode: Annotated[Literal["hybrid", "keyword", "vector"], option("--mode", "How to search.")] = "hybrid",
    max_tokens: Annotated[int, option("--max-tokens", "The longest answer.", min=1)] = 256,
    system: Annotated[str | None, option("--system", "The system prompt.")] = None,
    filter_text: Annotated[str, option("--filter", "Only documents that pass this filter.", metavar="JSON")] = "{}",
    required: Annotated[bool, option("--required/--no-required", "Answer only if a source is found.")] = True,
    as_json: options.Json = False,
) -> None:
    """Search a collection, stream an answer from what is found, and quote its sources."""
    from service.client import Client

    if not question.strip():
        raise UserError("The question is blank.")
    instructions = [{"role": "system", "content": system}] if system else []
    request = {
        "messages": [*instructions, {"role": "user", "content": question}],
        "collection": collection,
        "retrieve": {"top_k": top_k, "mode": mode, "filter": _parse_filter(filter_text), "required": required},
        "citations": True,
        "max_tokens": max_tokens,
    }
    with closing(Client(url, api_key)) as client:
        if collection not in (names := client.collections()):
            others = f" These have: {', '.join(map(repr, names[:10]))}." if names else ""
            raise UserError(f"The collection {collection!r} has no documents.{others}")
        answer = client.ask(request, None if as_json else lambda text: print(printable(text), end="", flush=True))
    hits = answer.last_chunk["sources"]
    account = {name: answer.last_chunk[name] for name in ("citations", "usage", "blend")}
    if as_json:
        sources = list(dict.fromkeys(hit["document_id"] for hit in hits))
        print(json.dumps({"answer": answer.text, "refusal": answer.refusal, "sources": sources, **account}))
    else:
        print(printable(answer.refusal or "\n".join(["", *_quotations(answer.text, account["citations"], hits)])))
    for warning in account["blend"]["warnings"]:
        if warning not in (answer.refusal or ""):
            print(printable(warning), file=sys.stderr)


def _parse_filter(text: str) -> Json:
    try:
        wanted = json.loads(text)
        json.dumps(wanted, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--filter is not valid JSON: {error}.") from error
    if not isinstance(wanted, dict):
        raise UserError("""--filter must be a JSON object, such as '{"team": "ops"}'.""")
    return wanted


def _quotations(answer: str, citations: Sequence[Json], hits: Sequence[Json]) -> Iterator[str]:
    """The lines under an answer."""
    quoted: dict[str, dict[str, None]] = defaultdict(dict)
    unsourced = []
    for citation in citations:
        if citation["text"] is None:
            unsourced.append(answer[citation["answer_start"] : citation["answer_end"]])
        else:
            quoted[_place(citation, hits)][_one_line(citation["text"])] = None
    if quoted:
        yield "\nSources:"
    for place, sentences in quoted.items():
        yield f"  {place}"
        yield from (f'    "{sentence}"' for sentence in sentences)
    if unsourced:
        yield "\nNo source was found for:"
        yield from (f'  "{sentence}"' for sentence in unsourced)
    if hits and not quoted:
        yield "\nThe model was given passages of:"
        yield from (f"  {_one_line(name)}" for name in dict.fromkeys(hit["document_id"] for hit in hits))


def _place(citation: Json, hits: Sequence[Json]) -> str:
    page = citation["page"] and f"page {citation['page']}"
    return _one_line(", ".join(filter(None, [citation["document_id"], _heading(citation, hits), page])))


def _heading(citation: Json, hits: Sequence[Json]) -> str | None:
    """A passage has the heading that it begins under, and may hold later ones."""
    from storage.markup import marks_of

    for hit in hits:
        if hit["document_id"] == citation["document_id"] and hit["start"] <= citation["start"] < hit["end"]:
            marks = marks_of(hit["text"], hit["document_id"])
            passed = [mark.heading for mark in marks if mark.heading and hit["start"] + mark.start <= citation["start"]]
            return passed[-1] if passed else hit["heading"]
    return None


def _one_line(text: str) -> str:
    return " ".join(text.split())
