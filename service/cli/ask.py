"""`kvblend ask`."""

import json
import sys
from contextlib import closing
from typing import Annotated, Literal

import typer

from service.cli import options
from service.cli.options import option, printable
from storage.errors import UserError


def ask(
    question: Annotated[str, typer.Argument(help="It is also the search text.")],
    *,
    collection: Annotated[str, option("--collection", "The collection to search.")] = "default",
    url: Annotated[str, option("--url", "The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, option("--api-key", "The server's API key.")] = None,
    top_k: Annotated[int, option("--top-k", "How many segments to retrieve.", min=1)] = 8,
    mode: Annotated[Literal["hybrid", "keyword", "vector"], option("--mode", "How to search.")] = "hybrid",
    max_tokens: Annotated[int, option("--max-tokens", "The longest answer.", min=1)] = 256,
    as_json: options.Json = False,
) -> None:
    """Search a collection, and stream an answer from what is found."""
    from service.client import Client

    if not question.strip():
        raise UserError("The question is blank.")
    request = {
        "messages": [{"role": "user", "content": question}],
        "collection": collection,
        "retrieve": {"top_k": top_k, "mode": mode},
        "max_tokens": max_tokens,
    }
    with closing(Client(url, api_key)) as client:
        if collection not in (names := client.collections()):
            others = f" These have: {', '.join(map(repr, names[:10]))}." if names else ""
            raise UserError(f"The collection {collection!r} has no documents.{others}")
        answer = client.ask(request, None if as_json else lambda text: print(printable(text), end="", flush=True))
    account = {name: answer.last_chunk[name] for name in ("usage", "blend")}
    sources = list(dict.fromkeys(hit["document_id"] for hit in answer.last_chunk["sources"]))
    if as_json:
        print(json.dumps({"answer": answer.text, "sources": sources, **account}))
    else:
        print("\n\nSources:" if sources else "", *(f"  {printable(name)}" for name in sources), sep="\n")
    for warning in account["blend"]["warnings"]:
        print(printable(warning), file=sys.stderr)
    if not sources:
        print(f"Nothing in {collection!r} suits the question, so the answer has no source.", file=sys.stderr)
