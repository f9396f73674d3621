"""Read a declaration back, and make values that TypeScript would take for it."""

import json
import re

from toolweave_bridge.declarations.render import declare_tools

TOKEN = re.compile(
    r'/\*.*?\*/|//[^\n]*|"(?:[^"\\]|\\.)*"|Record<string, unknown>|\[key: string\]|\.\.\.|-?\d[\d.e+-]*n?|[\w$]+|\S',
    re.DOTALL,
)
SAMPLES = {"string": ["", "a", "é"], "number": [0, 7], "boolean": [True, False], "null": [None]}
ANYTHING = [None, 1, "a", [], [1], {}, {"z": 1}]
UNKNOWN = ("unknown",)
ANY_OBJECT = ("object", {}, set(), UNKNOWN)


class Uninhabited(Exception):
    """The choices that were made leave no value."""


class DeclaredType:
    """The type of one tool's arguments. A node is a tuple that begins with its kind."""

    def __init__(self, tool):
        self.text = declare_tools({"t": tool})
        self._tokens = [token for token in TOKEN.findall(self.text) if not token.startswith(("/*", "//"))]
        self._at, self._aliases = 0, {}
        while not self._take("args"):
            if self._take("type") and self._tokens[self._at].startswith("$"):
                name = self._next()
                assert self._take("=")
                self._aliases[name] = self._union()
            else:
                self._next()
        self.is_optional = self._take("?")
        assert self._take(":")
        self._root = self._union()

    def samples(self, chance, tries):
        for _ in range(tries):
            try:
                value = self._sample([self._root], chance, 0)
            except Uninhabited:
                continue
            if isinstance(value, dict):
                yield value

    def _next(self):
        self._at += 1
        return self._tokens[self._at - 1]

    def _take(self, token):
        return self._tokens[self._at] == token and bool(self._next())

    def _joined(self, sign, read):
        parts = [read()]
        while self._take(sign):
            parts.append(read())
        return (sign, parts)

    def _union(self):
        return self._joined("|", lambda: self._joined("&", self._postfix))

    def _postfix(self):
        node = self._atom()
        while self._tokens[self._at : self._at + 2] == ["[", "]"]:
            self._at += 2
            node = ("array", [], 0, node)
        return node

    def _atom(self):
        token = self._next()
        if token == "(":
            node = self._union()
            assert self._take(")")
            return node
        if token in ("{", "["):
            return self._object() if token == "{" else self._tuple()
        if token.startswith("Record"):
            return ANY_OBJECT
        if token in (*SAMPLES, "unknown", "never"):
            return (token,)
        return ("alias", token) if token.startswith("$") else ("literal", json.loads(token.removesuffix("n")))

    def _object(self):
        members, required, others = {}, set(), None
        while not self._take("}"):
            name, is_optional = self._next(), self._take("?")
            assert self._take(":")
            if name == "[key: string]":
                others = self._union()
            else:
                name = json.loads(name) if name.startswith('"') else name
                members[name] = self._union()
                required |= set() if is_optional else {name}
            _ = self._take(";") or self._take(",")
        return ("object", members, required, others)

    def _tuple(self):
        leading, least, rest = [], 0, None
        while not self._take("]"):
            if self._take("..."):
                rest = self._postfix()[3]
            else:
                leading.append(self._union())
                least += not self._take("?")
            self._take(",")
        return ("array", leading, least, rest)

    def _atoms(self, node, chance):
        """Choose one option of each union, and give the types that must then all hold."""
        if node[0] == "alias":
            return self._atoms(self._aliases[node[1]], chance)
        if node[0] == "|":
            return self._atoms(chance.choice(node[1]), chance)
        if node[0] == "&":
            return [atom for part in node[1] for atom in self._atoms(part, chance)]
        return [] if node == UNKNOWN else [node]

    def _sample(self, nodes, chance, depth):
        atoms = [atom for node in nodes for atom in self._atoms(node, chance)]
        kinds = {atom[0] for atom in atoms}
        if not atoms:
            return chance.choice(ANYTHING)
        if depth > 8 or "never" in kinds:
            raise Uninhabited
        if "literal" in kinds:
            value = next(atom[1] for atom in atoms if atom[0] == "literal")
            kind = {str: "string", int: "number", float: "number", bool: "boolean"}.get(type(value))
            if all(atom == (kind,) or repr(atom) == repr(("literal", value)) for atom in atoms):
                return value
            raise Uninhabited
        if len(kinds) > 1:
            raise Uninhabited
        [kind] = kinds
        if kind in SAMPLES:
            return chance.choice(SAMPLES[kind])
        return (self._sample_object if kind == "object" else self._sample_array)(atoms, chance, depth + 1)

    def _sample_object(self, atoms, chance, depth):
        # Beside another object type, it is there only to rule out the other kinds of value.
        atoms = [atom for atom in atoms if atom is not ANY_OBJECT] or atoms
        signatures = [others for *_, others in atoms if others]
        names = dict.fromkeys([*(name for _, members, *_ in atoms for name in members), *["z"] * bool(signatures)])
        return {
            name: self._sample([*(atom[1][name] for atom in atoms if name in atom[1]), *signatures], chance, depth)
            for name in names
            if any(name in required for _, _, required, _ in atoms) or chance.random() < 1 / (depth + 1)
        }

    def _sample_array(self, atoms, chance, depth):
        length = max(least for _, _, least, _ in atoms) + chance.randrange(3)
        if any(length > len(leading) and not rest for _, leading, _, rest in atoms):
            raise Uninhabited
        return [
            self._sample([leading[at] if at < len(leading) else rest for _, leading, _, rest in atoms], chance, depth)
            for at in range(length)
        ]
