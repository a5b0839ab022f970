"""Stores that released versions wrote, each beside the tiny model that it was written with. Never rewrite one.

This fails if a change to the files, the catalog, its indexes, the keys, the cutting or the lead-in would lose
what users stored.
"""

import shutil
from pathlib import Path

import pytest

from tests.support.servers import chat, serving, sources

LEARNED = "A notice that the server learned: the evening boat leaves from the north pier."


def texts(answer):
    return [segment["text"] for segment in answer.json()["blend"]["segments"]]


@pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def test_a_released_store_opens_whole(release, tmp_path):
    store = shutil.copytree(release / "store", tmp_path / "store")
    with serving(str(release / "model"), store) as client:
        blend = {"mode": "blend", "explain": True}
        answer = chat(client, f"{LEARNED}\n\nWhen?", documents=[{"id": "long"}, {"id": "short"}], blend=blend)
        pasted = chat(client, client.get("/v1/documents/long").json()["text"], blend=blend)
        retrieved = chat(client, "cafe", retrieve={}, blend=blend)
    assert sources(answer) == ["disk"] * len(list(store.glob("segments/*/*")))
    assert texts(answer)[-2:] == ["Café\nThe soup is smoked haddock.", LEARNED]
    assert len(texts(pasted)) == len(texts(answer)) - 2
    assert texts(retrieved) == ["Café\nThe soup is smoked haddock."]
