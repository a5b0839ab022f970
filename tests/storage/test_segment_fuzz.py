"""Whatever a file holds, reading it gives the right KV or a clean error, in bounded memory."""

import json
import os
import random
import tracemalloc
from contextlib import closing

from storage.errors import DamagedSegmentError
from storage.kv.segment import SegmentKV
from storage.kv.segment_file import SegmentReader, serialize
from storage.kv.segment_format import check_file
from tests.support.synthetic import PARTS, SHAPE, is_right, key_of, kv_of

KEY = key_of("fuzz")
GOOD = serialize(KEY, kv_of(KEY))
HEADER_END = 8 + int.from_bytes(GOOD[:8], "little")
ODD = [
    None,
    True,
    -1,
    0,
    2**31,
    2**63,
    10**400,
    1.5,
    float("inf"),
    "",
    "F16",
    "F32",
    [],
    [2**40] * 4,
    [[1]],
    {},
    [0, 2**40],
]


def with_odd_header(chance):
    place = header = json.loads(GOOD[8:HEADER_END])
    while True:
        at = chance.choice(list(place) if isinstance(place, dict) else range(len(place)))
        if not isinstance(place[at], dict | list) or chance.random() < 0.3:
            break
        place = place[at]
    place[at] = chance.choice([*ODD, header[chance.choice(PARTS)]["data_offsets"][:]])
    if chance.random() < 0.2:
        del place[at]
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + GOOD[HEADER_END:]


def mutated(chance):
    at, noise = int(chance.random() ** 2 * len(GOOD)), chance.randbytes(chance.randint(1, 9))
    return chance.choice(
        [
            GOOD[:at],
            GOOD[:at] + noise + GOOD[at + len(noise) :],
            GOOD[:at] + noise + GOOD[at:],
            GOOD + noise,
            chance.getrandbits(chance.randint(1, 64)).to_bytes(8, "little") + GOOD[8:],
            (50_000).to_bytes(8, "little") + b"[" * 50_000,
            *[with_odd_header(chance)] * 4,
        ]
    )


def test_the_reader_gives_right_kv_or_a_clean_error_in_bounded_memory(tmp_path):
    chance, path, refused = random.Random(0), tmp_path / "segment", 0
    cases = int(os.environ.get("FUZZ_CASES", "600"))
    tracemalloc.start()
    try:
        for _ in range(cases):
            path.write_bytes(mutated(chance))
            try:
                with closing(SegmentReader(path.open("rb"), KEY, SegmentKV.blank(SHAPE))) as reader:
                    for name in PARTS:
                        reader.read([name])
                assert is_right(reader.segment.parts(), KEY)
            except DamagedSegmentError:
                refused += 1
            try:
                check_file(path, KEY)
            except DamagedSegmentError:
                continue
            assert path.read_bytes().endswith(GOOD[HEADER_END:])
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert refused > 0.9 * cases
