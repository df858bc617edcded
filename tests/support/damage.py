"""Seeded damage to messages."""

import msgpack

ODD_VALUES = [None, True, -1, 2**32, 2**64 - 1, float("nan"), "", "x" * 999, b"\xff", [], {}, [[]]]


def damage_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        place = chance.randrange(len(data) + 1)
        data[place : place + chance.choice([0, 1, 1, 9999])] = chance.randbytes(
            chance.randint(0, 2)
        )
    return bytes(data)


def damage_value(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.85:
        value = value.copy()
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.15:
            del value[key]
        else:
            value[key] = damage_value(value[key], chance)
        return value
    return chance.choice(ODD_VALUES)


def damaged(frames, chance):
    frames = list(frames)
    place = chance.randrange(len(frames))
    match chance.randrange(4):
        case 0:
            frames[place] = damage_bytes(frames[place], chance)
        case 1:
            frames.insert(place + 1, chance.randbytes(8))
        case _:
            frames[0] = msgpack.packb(damage_value(msgpack.unpackb(frames[0]), chance))
    return frames
