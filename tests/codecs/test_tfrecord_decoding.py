"""The TFRecord decoder's checksums, framing, compression and protobuf, without a corpus."""

import gzip
import io
import json
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feeder._codecs import tfrecord
from feeder._codecs.tfrecord import (
    DamagedRecord,
    DecompressionError,
    MalformedExampleError,
    parse_example,
)
from tests.support.tfrecords import (
    COMPRESSIONS,
    example,
    framed,
    map_entry,
    sized,
    varint,
    with_checksum,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
PAYLOADS = [b"first", b"", b"the third payload"]
OFFSETS = [0, 21, 37, 70]


def read(data):
    file = io.BytesIO(data)
    if tfrecord.is_compressed(file):
        file = io.BytesIO(b"".join(tfrecord.unpack(file)))
    return list(tfrecord.read_records(file))


def values(payload):
    return {
        key: [payload[place] for place in each.strings] + each.floats + each.integers
        for key, each in parse_example(payload).items()
    }


@seeded
@given(st.lists(st.binary(max_size=80), max_size=5), st.sampled_from(list(COMPRESSIONS)))
def test_records_come_back_with_their_offsets(payloads, compression):
    plain = framed(*payloads)
    records = read(COMPRESSIONS[compression](plain))
    assert [(each.number, each.payload) for each in records] == list(enumerate(payloads))
    assert all(plain[each.payload_offset :].startswith(each.payload) for each in records)


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_length_that_begins_like_a_compressed_stream_is_a_length(length):
    assert [each.payload for each in read(framed(bytes(length)))] == [bytes(length)]


def test_joined_streams_and_large_ones_unpack_whole_in_bounded_pieces():
    pieces = list(tfrecord.unpack(io.BytesIO(gzip.compress(bytes(3 << 20)) + gzip.compress(b"a"))))
    assert b"".join(pieces) == bytes(3 << 20) + b"a"
    assert max(map(len, pieces)) <= 1 << 20


def test_every_cut_inside_a_record_is_reported_at_that_record():
    data = framed(*PAYLOADS)
    for cut in set(range(len(data))) - set(OFFSETS):
        *whole, damage = read(data[:cut])
        assert [each.payload for each in whole] == PAYLOADS[: len(whole)]
        assert damage.offset == max(offset for offset in OFFSETS if offset < cut)
        assert damage.cause.startswith("truncated")


def test_every_flipped_bit_is_reported_at_its_record_and_gives_no_wrong_payload():
    data = framed(*PAYLOADS)
    for bit in range(8 * len(data)):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        found = read(changed)
        (damage,) = (each for each in found if isinstance(each, DamagedRecord))
        assert OFFSETS[damage.number] == damage.offset <= bit // 8 < OFFSETS[damage.number + 1]
        assert all(each.payload == PAYLOADS[each.number] for each in found if each is not damage)
        in_header = bit // 8 < damage.offset + 12
        assert len(found) == (damage.number + 1 if in_header else len(PAYLOADS))


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_every_cut_of_a_compressed_file_is_reported(compression):
    data = COMPRESSIONS[compression](framed(*PAYLOADS))
    for cut in range(2, len(data)):
        with pytest.raises(DecompressionError, match=f"breaks off at byte {cut}$"):
            read(data[:cut])
    for damaged in (data[:-1] + bytes([data[-1] ^ 1]), data + b"more"):
        with pytest.raises(DecompressionError, match="damaged compressed data between bytes"):
            read(damaged)


def test_a_length_is_bounded_before_anything_is_allocated():
    (damage,) = read(with_checksum(struct.pack("<Q", 2**63)))
    assert damage.cause.startswith("truncated")


runs = st.lists(st.tuples(st.booleans(), st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4)))
unknown = st.sampled_from([b"", b"\x78\x05", b"\x79" + bytes(8), b"\x7a\x01z", b"\x7d" + bytes(4)])


@seeded
@given(st.lists(st.tuples(st.sampled_from("aé"), runs, st.booleans()), max_size=4), unknown)
def test_any_encoding_of_integer_lists_decodes(entries, other):
    payload = b""
    for key, parts, value_first in entries:
        numbers = other.join(
            sized(1, b"".join(map(varint, run)))
            if packed
            else b"".join(b"\x08" + varint(each) for each in run)
            for packed, run in parts
        )
        fields = [sized(1, key.encode()), sized(2, other + sized(3, numbers))]
        entry = other.join(reversed(fields) if value_first else fields)
        payload += sized(1, sized(1, entry) + other) + other
    assert values(payload) == {
        key: [each for _, run in parts for each in run] for key, parts, _ in entries
    }


def test_floats_and_strings_decode_and_the_last_kind_of_list_wins():
    floats = sized(2, sized(1, struct.pack("<2f", 1.5, -2)) + b"\x0d" + struct.pack("<f", 3))
    strings = sized(1, sized(1, b"ab") + sized(1, b""))
    features = {"f": floats + floats, "b": floats + strings, "none": b""}
    payload = sized(1, b"".join(map_entry(*each) for each in features.items()))
    assert values(payload) == {"f": [1.5, -2, 3] * 2, "b": [b"ab", b""], "none": []}


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"\x0a\x05ab", "the field at byte 0 is longer than its message"),
        (b"\x08" + b"\xff" * 10 + b"\x01", "the number at byte 1 has no end"),
        (b"\x08\x01\x00", "byte 2 begins no field"),
        (b"\x0f", "byte 0 begins no field"),
        (sized(1, sized(1, sized(1, b"\xff"))), "the key at byte 4 is not UTF-8"),
        (sized(1, map_entry("f", sized(2, sized(1, b"abc")))), "end inside a value"),
    ],
)
def test_a_malformed_example_is_rejected_with_its_offset(payload, cause):
    with pytest.raises(MalformedExampleError, match=cause):
        parse_example(payload)


@settings(seeded, max_examples=200)
@given(st.integers(0, 50), st.integers(0, 3), st.binary(max_size=3))
def test_an_altered_payload_decodes_or_is_rejected(at, removed, inserted):
    payload = example(wav=b"12345678", txt=[1, 300, -1])
    with suppress(MalformedExampleError):
        values(payload[:at] + inserted + payload[at + removed :])


@pytest.mark.parametrize("name", ["cases", "cases_gzip", "cases_zlib"])
def test_wire_cases_decode_as_protobuf_does(shared, name):
    folder = shared / "golden/tfrecord"
    cases = json.loads((folder / "expected/wire_cases.json").read_text())
    records = read((folder / f"wire/{name}.tfrecord").read_bytes())
    for record, case in zip(records, cases, strict=True):
        assert values(record.payload) == {
            key: [bytes.fromhex(v) if isinstance(v, str) else v for v in feature["values"]]
            for key, feature in case["features"].items()
        }


def test_all_damage_is_found_also_where_tensorflow_misses_it(shared):
    folder = shared / "golden/tfrecord"
    cases = json.loads((folder / "expected/damaged.json").read_text())
    assert len(cases) == 5
    for name, case in cases.items():
        data = (folder / "damaged" / name).read_bytes()
        if case["compression"]:
            with pytest.raises(DecompressionError, match="truncated"):
                read(data)
        else:
            damaged = [each.number for each in read(data) if isinstance(each, DamagedRecord)]
            assert damaged == [case["records_before_stop"]]
