"""Seeded JSON values and texts, biased towards the places where the codec changes path."""

import json
import math
import struct
from random import Random

SAFE = 2**53 - 1

_ALPHABETS = ["abc XYZ09", 'a"\\/\b\f\n\r\t\x00\x1f\x7f', "a\x80é\xff", "aĀ\u07ff\u0800\u2028\u8000\uffff😀\U0010ffff"]
_HALVES = "a\ud800\udbff\udc00\udfff"
# Around one, two and four vectors, and the longest key that is cached.
_LENGTHS = [0, 1, 2, 3, 4, 7, 8, 15, 16, 17, 30, 31, 32, 33, 64, 65, 130]
_KEYS = ["", "a", "ab", "b", "id", "__proto__", "toJSON", "length", "constructor", "0", "1", "10", "01", "-1", "1.5"]
_KEYS += ["2147483647", "2147483648", "4294967294", "4294967295", "k" * 31, "k" * 32, "é", 'q"']
_DOUBLES = [0.1, 5e-324, 2.2250738585072014e-308, 1.7976931348623157e308, 1e21, 1e-7, 1e23, 2.0**53, 2.0**-7, 0.3]
_INTEGERS = [0, 2**31 - 1, 2**31, 2**32, SAFE - 1, SAFE]
_NOISE = [*"{}[]\",:\\ \t\n\r-+.eE0159utfn/'x", "\x00", "\x0b", "\x0c", "\x1f", "\xa0", "\ufeff", "\ud800", "é", "//"]


class Documents:
    def __init__(self, seed, *, large_integers=False, half_pairs=False):
        self.random = Random(seed)
        self._large_integers = large_integers
        self._alphabets = [*_ALPHABETS, _HALVES] if half_pairs else _ALPHABETS

    def string(self):
        alphabet = self.random.choice(self._alphabets) + "p" * self.random.choice([0, 200])
        return "".join(self.random.choices(alphabet, k=self.random.choice(_LENGTHS)))

    def key(self):
        return self.random.choice(_KEYS) if self.random.random() < 0.8 else self.string()

    def double(self):
        random = self.random
        (any_bits,) = struct.unpack("d", random.randbytes(8))
        near_power = math.nextafter(2.0 ** random.randint(-12, 64), random.choice([0, math.inf]))
        scaled = random.random() * 10 ** random.randint(-8, 22)
        number = random.choice([any_bits, near_power, scaled, round(scaled, 2), random.choice(_DOUBLES)])
        return number * random.choice([1, -1]) if number and math.isfinite(number) else 0.5

    def integer(self):
        random = self.random
        choices = [random.choice(_INTEGERS), random.getrandbits(random.randint(1, 53))]
        if self._large_integers:
            choices += [SAFE + random.randint(1, 3), 2**64 + random.randint(-1, 1), random.getrandbits(200)]
        return random.choice(choices) * random.choice([1, -1])

    def decimal_text(self):
        """A number with a fraction or an exponent, in more digits or fewer than a double needs."""
        random = self.random
        whole = random.randrange(10 ** random.randint(0, 18))
        fraction = "".join(
            random.choices("0123456789" + random.choice(["", "0" * 50, "9" * 50]), k=random.randint(1, 21))
        )
        exponent = random.choice(["", "", "", "e5", "E+02", "e-17", f"e{random.randint(-340, 280)}"])
        return f"{random.choice(['', '-'])}{whole}.{fraction}{exponent}"

    def value(self, depth=3):
        count, kind = self.random.randrange(5), self.random.randrange(8 if depth else 4)
        if kind < 4:
            return [self.string, self.double, self.integer, lambda: self.random.choice([None, True, False])][kind]()
        if kind < 6:
            return {self.key(): self.value(depth - 1) for _ in range(count)}
        return [self.value(depth - 1) for _ in range(count)]

    def text(self, depth=3):
        """Valid text with repeated keys, stray white space and any spelling of strings and numbers."""
        random = self.random
        count, kind = random.randrange(5), random.randrange(7 if depth else 3)
        if kind == 0:
            body = self.decimal_text()
        elif kind < 3:
            body = self._spell(self.value(0))
        elif kind < 5:
            body = "{" + ",".join(f"{self._spell(self.key())}:{self.text(depth - 1)}" for _ in range(count)) + "}"
        else:
            body = "[" + ",".join(self.text(depth - 1) for _ in range(count)) + "]"
        return random.choice(["", "", " ", "\r\n\t"]) + body + random.choice(["", "", " "])

    def damaged_text(self):
        text = self.text(2)
        at = self.random.randrange(len(text))
        rest = self.random.choice([text[at:], text[at + 1 :], text[at + 1 :], ""])
        return text[:at] + self.random.choice([*_NOISE, *[""] * 10]) + rest

    def _spell(self, value):
        return json.dumps(value, ensure_ascii=self.random.random() < 0.4)


def as_doubles(value):
    """JavaScript has one kind of number, so 2.0 comes back as 2. Anything else must keep its type too."""
    if isinstance(value, dict):
        return {key: as_doubles(member) for key, member in value.items()}
    if isinstance(value, list):
        return [as_doubles(item) for item in value]
    if type(value) is int and abs(value) <= SAFE:
        value = float(value)
    return (type(value).__name__, value)
