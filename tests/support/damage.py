"""Seeded damage to messages."""

import msgpack

ODD_VALUES = [None, True, -1, 2**32, 2**64 - 1, float("nan"), "", "x" * 999, b"\xff", [], {}, [[]]]


def damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        place = rng.randrange(len(data) + 1)
        data[place : place + rng.choice([0, 1, 1, 9999])] = rng.randbytes(rng.randint(0, 2))
    return bytes(data)


def damage_value(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = damage_value(value[key], rng)
        return value
    return rng.choice(ODD_VALUES)


def damaged(frames, rng):
    frames = list(frames)
    place = rng.randrange(len(frames))
    match rng.randrange(4):
        case 0:
            frames[place] = damage_bytes(frames[place], rng)
        case 1:
            frames.insert(place + 1, rng.randbytes(8))
        case _:
            frames[0] = msgpack.packb(damage_value(msgpack.unpackb(frames[0]), rng))
    return frames
