"""Stores that released versions wrote, each beside the tiny model that it was written with. Never rewrite one.

This fails if a change to the files, the catalog, the keys, the cutting or the lead-in would lose what users stored.
"""

import shutil
from pathlib import Path

import pytest

from tests.support.servers import chat, serving, sources


@pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def test_a_released_store_opens_whole(release, tmp_path):
    store = shutil.copytree(release / "store", tmp_path / "store")
    with serving(str(release / "model"), store) as client:
        answer = chat(client, documents=[{"id": "long"}, {"id": "short"}], blend={"mode": "blend", "explain": True})
    assert sources(answer) == ["disk"] * len(list(store.glob("segments/*/*")))
    assert answer.json()["blend"]["segments"][-1]["text"] == "Café\nThe soup is smoked haddock."
