"""Documents whose KV is a function of their words, so that a wrong file can be told from a right one."""

import hashlib

import torch

from service.search.searcher import Search, Searcher
from storage.catalog.catalog import SegmentRow
from storage.document import Document
from storage.kv.loading import Loading
from storage.kv.segment import LayerShape, SegmentKV, SegmentShape
from storage.kv.segment_file import serialize
from storage.kv.segment_writer import SegmentWriter
from tests.support.files import stats_of

SHAPE = SegmentShape((LayerShape(planes=2, heads=2, width=16),) * 3, tokens=11, digest_tokens=2, dtype=torch.bfloat16)
PARTS = list(SegmentKV.blank(SHAPE).parts())


def key_of(word):
    return hashlib.sha256(word.encode()).hexdigest()


def kv_of(key):
    chance = torch.Generator().manual_seed(int(key[:8], 16))
    kv = torch.randn(3, 2, 2, SHAPE.tokens, 16, generator=chance).bfloat16().view(torch.uint8)
    return SegmentKV(SHAPE, kv.flatten(), torch.arange(6, dtype=torch.int32).view(3, 2))


FILE_BYTES = len(serialize(key_of(""), kv_of(key_of(""))))


def is_right(parts, key):
    return parts.keys() == set(PARTS) and all(
        torch.equal(parts[name], part) for name, part in kv_of(key).parts().items()
    )


def read(store, key):
    with Loading(store, {key: SHAPE}, [PARTS[:3], PARTS[3:]]) as loading:
        loading.wait(*PARTS)
    return loading.segments[key].parts()


def put(catalog, store, name, text):
    """Each word is a segment."""
    rows = rows_of(text)
    with catalog.disk.filling():
        for row in rows:
            if not catalog.disk.has(row.key):
                SegmentWriter(store.disk).write(row.key, kv_of(row.key))
        catalog.put("t", "c", [(Document(text, name), rows)])


def put_job(catalog, scope, collection, documents):
    """Each word is a segment, whose KV is left to the job."""
    entries = [(document, rows_of(document.text)) for document in documents]
    return catalog.put_with_job(scope, collection, entries)[0]


def rows_of(text):
    return [SegmentRow(word, SHAPE.tokens, key_of(word)) for word in text.split()]


def texts(catalog):
    names = [listing.id for listing in catalog.listings("t", "c")]
    return {name: document.text for name, document in catalog.get("t", "c", names).items()}


def on_disk(folder):
    """The size of each segment file, those set aside too."""
    found = stats_of(folder, "segments/*/*", "damaged/*")
    return {path.name.removesuffix(".safetensors"): stat.st_size for path, stat in found.items()}


def search(catalog, text, count=10, place=("t", ["c"]), wanted=None):
    """By keywords."""
    found = Searcher(catalog).search(Search(*place, [text], count, "keyword", wanted), [])
    return [one.hit for one in found]
