"""`make run`: starts a server, stores the sample documents, asks with and without blending, and keeps serving.

Arguments go to `kvblend serve`.
"""

import argparse
import json
import os
import signal
import sys
from contextlib import closing, suppress

from service.child_server import child_server
from service.client import Client
from service.measure.questions.question import sample_documents
from storage.errors import UserError

_QUESTION = "What is the cafeteria's best-selling dish?"


def show(client: Client) -> None:
    documents = sample_documents()
    print(f"\nPrecomputing {len(documents)} sample documents ...", flush=True)
    stored = client.precompute(documents, "sample")
    print(f"{sum(entry['tokens'] for entry in stored):,} tokens are on disk.\n\nQuestion: {_QUESTION}", flush=True)
    request = {
        "collection": "sample",
        "documents": [{"id": document.id} for document in documents],
        "messages": [{"role": "user", "content": _QUESTION}],
        "max_tokens": 48,
    }
    for mode in ("full", "blend"):
        answer = client.ask({**request, "blend": {"mode": mode, "prefix_cache": False}})
        account = answer.last_chunk["blend"]
        work = f"{account['recomputed_tokens']:,} of {account['context_tokens']:,} tokens computed"
        print(
            f"\n{mode:>6}: first token in {answer.first_token_seconds:.2f} s, {work}\n        {answer.text}", flush=True
        )
    example = {
        "collection": "sample",
        "documents": [{"id": "fleet/kittiwake.md"}, {"id": "fleet/petrel.md"}],
        "messages": [{"role": "user", "content": "How many cars can the Petrel carry?"}],
        "temperature": 0,
    }
    print(f"\nStill serving; Ctrl-C stops it. Open {client.url} in a browser, or try:\n")
    print(f"curl {client.url}/v1/chat/completions \\")
    print(f"  -H 'Content-Type: application/json' -d '{json.dumps(example)}'\n", flush=True)


def _relay(line: str) -> None:
    """Requests' lines would run through the answers."""
    if " INFO request " not in line:
        sys.stderr.write(line)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", default=next(iter(os.environ.get("KVBLEND_API_KEY", "").split()), ""))
    key = parser.parse_known_args()[0].api_key.split(":", 1)[-1]
    try:
        with suppress(KeyboardInterrupt), child_server(sys.argv[1:], log=_relay) as server:
            with closing(Client(server.url, key)) as client:
                show(client)
            sys.exit(server.wait())
    except UserError as error:
        sys.exit(f"kvblend: {error}")


if __name__ == "__main__":
    main()
