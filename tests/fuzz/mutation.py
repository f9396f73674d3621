"""Seeded changes to bytes and to JSON."""

ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 2**63, -(2**70), 1e308),
    *("", "x", "\0", "\ud800", "../x", "NaN", "-1", "x" * 3000),
    *([], [None], [[]], ["x", 1], {}, {"type": "x"}, {"name": 1}, {"": {}}),
]


def mutate_bytes(random, data, donors, words=()):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        start = random.randint(0, len(data))
        end = min(len(data), start + random.choice([0, 1, 1, 2, 8, 64]))
        donor = random.choice(donors)
        at = random.randint(0, len(donor))
        pieces = [b"", random.randbytes(end - start), donor[at : at + random.choice([4, 20, 200])]]
        pieces += [data[start:end] * random.choice([2, 3, 300]), *random.sample(words, min(len(words), 3))]
        data[start:end] = random.choice(pieces)
    return bytes(data)


def mutate_json(random, value, donors):
    """Change one place: drop it, or put there an odd value or a part of a donor."""
    if isinstance(value, dict | list) and value and random.random() < 0.9:
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed = value.copy()
        if random.random() < 0.15:
            del changed[key]
        else:
            changed[key] = mutate_json(random, value[key], donors)
        return changed
    if random.random() < 0.7:
        return random.choice(ODD_VALUES)
    part = random.choice(donors)
    while isinstance(part, dict | list) and part and random.random() < 0.8:
        part = random.choice(list(part.values()) if isinstance(part, dict) else part)
    return part


def mutate_list(random, items, change):
    """Change, drop, repeat or move an item, or cut the list short."""
    items = list(items)
    for _ in range(random.choice([1, 1, 2, 3])):
        if items:
            at, action = random.randrange(len(items)), random.random()
            if action < 0.7:
                items[at] = change(items[at])
            elif action < 0.8:
                del items[at : at + random.choice([1, 1, len(items)])]
            else:
                items.insert(random.randrange(len(items)), items[at] if action < 0.9 else items.pop(at))
    return items
