"""Seeded changes to bytes, text, JSON and GGUF metadata. Each takes a `random.Random`."""

import copy
import json
import math
import re

import numpy as np

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e[/red][link=x]\nerror: forged"
COUNTS = (0, 1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 96, 255, 256, 257, 1024, 1025, 65535, 65536)
HUGE = (1 << 20, 1 << 22, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, (1 << 63) - 1, 1 << 63, (1 << 64) - 1)
FRACTIONS = (0.0, -0.0, 0.5, -1.0, 1e-45, 1.2e-38, 1e-30, 1e30, 3.4e38, 1e39, 1e300, math.inf, -math.inf, math.nan)
EXTREMES = (0.0, 1e-45, 1.2e-38, 1e-30, 1e-20, 6e4, 1e19, 1e30, 3e38, -3e38)
TEXTS = ("", " ", "0", "..", "../x", "/", "a/b", "\0", "é", "\ud800", "*", "(", "{{", "=1+1", "x" * 300, HOSTILE)
OTHERS = (
    None,
    True,
    False,
    [],
    {},
    [[]],
    [None],
    [1, 2],
    ["a", "b"],
    {"": None},
    {"type": "x"},
    -1,
    -(1 << 31),
    9**400,
)


def number_near(rng, number):
    return rng.choice([number + 1, number - 1, 2 * number, number // 2, *rng.choices(COUNTS, k=3), rng.choice(HUGE)])


def changed_bytes(rng, data, start=0, stop=None):
    """One to three changes between `start` and `stop`. Most keep the length, so that later offsets still hold."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(start, stop or len(data) + 1), rng.choice((1, 4, 4, 8))
        number = number_near(rng, int.from_bytes(data[at : at + size], "little")) % (1 << 8 * size)
        match rng.randrange(10):
            case 0:
                return bytes(data[:at])
            case 1:
                data[at : at + size] = rng.randbytes(rng.randrange(9))
            case 2 | 3:
                data[at : at + size] = rng.randbytes(size)
            case 4:
                with np.errstate(all="ignore"):
                    data[at : at + 4] = np.float32(rng.choice(FRACTIONS)).tobytes()
            case _:
                data[at : at + size] = number.to_bytes(size, "little")
    return bytes(data)


def changed_text(rng, text, words=()):
    """Word by word, with `words` to put in."""
    parts = re.findall(r"\w+|\s+|.", text) or [""]
    for _ in range(rng.randint(1, 3)):
        at, start = rng.randrange(len(parts)), rng.randrange(len(parts))
        choices = (*words, *TEXTS, *map(str, (*COUNTS, *HUGE, *FRACTIONS)))
        new = rng.choice(["", "".join(parts[start : start + rng.randint(1, 9)]), *rng.choices(choices, k=2)])
        parts[at] = rng.choice(["", parts[at]]) + new
    return "".join(parts)


def _leaves(value):
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _replacement(rng, old, whole):
    if rng.random() < 0.5:
        if type(old) is int:
            return number_near(rng, old)
        if isinstance(old, float):
            return rng.choice(FRACTIONS)
        if isinstance(old, str):
            return rng.choice([changed_text(rng, old), rng.choice([old, *_leaves(whole)]), old + HOSTILE])
    return copy.deepcopy(rng.choice(rng.choice((COUNTS, HUGE, FRACTIONS, TEXTS, OTHERS, OTHERS, [[old]]))))


def changed_json(rng, whole, keys=()):
    """Changes, removes, renames or adds one or two entries at any depth. New ones are named from `keys`."""
    whole = copy.deepcopy(whole)
    for _ in range(rng.choice((1, 1, 2))):
        holder, place, inner = None, None, whole
        while isinstance(inner, dict | list) and inner and (holder is None or rng.random() < 0.85):
            holder, place = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            inner = holder[place]
        kind = rng.random()
        if holder is None:
            break
        if kind < 0.12:
            del holder[place]
        elif kind < 0.2 and isinstance(holder, dict):
            holder[changed_text(rng, place)] = holder.pop(place) if kind < 0.16 else copy.deepcopy(inner)
        elif kind < 0.2:
            holder.append(copy.deepcopy(inner))
        elif kind < 0.45 and keys:
            rng.choice([whole, holder if isinstance(holder, dict) else whole])[rng.choice(keys)] = _replacement(
                rng, rng.choice([2, 1.0, "linear", {}]), whole
            )
        else:
            holder[place] = _replacement(rng, inner, whole)
    return whole


def change_json_file(rng, path, keys=()):
    text = path.read_text() if path.exists() else '{"a": 1}'
    if rng.random() < 0.05:
        path.write_bytes(changed_bytes(rng, text.encode()))
    else:
        path.write_text(json.dumps(changed_json(rng, json.loads(text), keys)))


def _storable(text):
    return text.encode(errors="replace").decode()


def _numbers(rng, kind, count):
    choices = FRACTIONS if np.dtype(kind).kind == "f" else (*COUNTS, *HUGE, -1)
    with np.errstate(all="ignore"):
        return np.array([np.array(rng.choice(choices)).astype(kind) for _ in range(count)], kind)


def changed_value(rng, old):
    """Another value that a GGUF can hold, often of the same type."""
    if rng.random() < 0.65:
        if type(old) is int:
            return number_near(rng, old) % (1 << 32)
        if isinstance(old, float):
            return _numbers(rng, "f4", 1)[0]
        if isinstance(old, str) and old.startswith('{"'):
            return json.dumps(changed_json(rng, json.loads(old)))
        if isinstance(old, str):
            return _storable(changed_text(rng, old))
        if isinstance(old, np.ndarray | list) and len(old):
            new = old.copy()
            other = _storable(rng.choice([*TEXTS, rng.choice(old)])) if isinstance(old, list) else None
            new[rng.randrange(len(new))] = _numbers(rng, old.dtype, 1)[0] if other is None else other
            return new[: rng.choice([None, None, -1, 1, 0])]
    numbers = _numbers(rng, rng.choice(("u1", "i1", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "?")), 3)
    text = _storable(rng.choice(TEXTS))
    return rng.choice([numbers[0], numbers[1], numbers, numbers[:1], numbers[:0], text, [text, text], []])
