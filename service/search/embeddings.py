"""The embedding model with its vectors in a catalog, or the reason why there is none."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blender.kernels.choice import choose_device
from blender.models.embedder import Embedder
from blender.work import Work
from storage.catalog.catalog import Catalog
from storage.errors import UserError
from storage.search.languages import COMMON, ENGLISH, LATIN, language_of
from storage.search.searched import Searched
from storage.search.terms import words_of
from storage.search.vectors import Vectors

PASSAGES_A_TURN = 16
_TELLING_LETTERS = 5  # shorter words of other languages are in any English vocabulary, as parts of names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Embeddings:
    name: str
    embedder: Embedder
    vectors: Vectors

    @cached_property
    def languages(self) -> set[str]:
        """Those that the model reads, going by whether it knows most of their common words."""

        def is_read(name: str, words: Collection[str]) -> bool:
            telling = [word for word in words if name not in LATIN or len(word) >= _TELLING_LETTERS]
            return 3 * sum(map(self.embedder.knows, telling)) >= 2 * len(telling)

        return {ENGLISH, *(name for name, words in COMMON.items() if is_read(name, words))}

    def reads(self, text: str) -> bool:
        return language_of(words_of(text)) in self.languages

    def of_passages(self, texts: Mapping[int, Searched]) -> Work[dict[int, np.ndarray]]:
        """It tokenises at once, and leaves the rest to whoever runs the work."""
        windows = [self.embedder.windows(one.body, "passage", one.subject) for one in texts.values()]

        def work() -> Work[dict[int, np.ndarray]]:
            return dict(zip(texts, (yield from self.embedder.embed(windows)), strict=True))

        return work()


@dataclass(frozen=True)
class NoEmbeddings:
    reason: str

    def __bool__(self) -> bool:
        return False


TURNED_OFF = NoEmbeddings("The server has no embedding model (--embedding-model).")


def load_embeddings(name: str, device: str, catalog: Catalog) -> Embeddings | NoEmbeddings:
    """A failure is no reason not to serve."""
    if name == "none":
        return TURNED_OFF
    try:
        embedder = Embedder(name, choose_device(device))
        vectors = Vectors(catalog.database, embedder.fingerprint, embedder.dimensions)
    except Exception as error:  # a model of another kind can fail in any way
        cause = error if isinstance(error, UserError) else f"{name!r} does not embed texts: {error!r:.200}"
        log.warning("Without an embedding model, search is by keyword alone. %s", cause)
        return NoEmbeddings(f"The embedding model {name!r} could not be loaded. The server's log has the cause.")
    log.info("Loaded %s: %s dimensions, searched through %s", name, embedder.dimensions, vectors.signs.name)
    return Embeddings(name, embedder, vectors)
