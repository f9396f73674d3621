"""References: what is inlined, what is named, and what a hostile graph may cost."""

import re

import pytest
from pydantic import BaseModel

from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.tools.decorator import tool
from toolweave_bridge.tools.tool import Tool

STRING = {"type": "string"}


def record(**properties):
    return {"type": "object", "properties": properties}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def address(last):
    return record(street=STRING, city=STRING, country=STRING, **{last: STRING})


def declare(**schemas):
    return declare_tools({name: Tool(name=name, handler=print, input_schema=s) for name, s in schemas.items()})


def aliases(declared):
    return re.findall(r"type (\$\w+) =", declared)


def test_a_definition_used_once_is_inlined_and_an_unused_one_is_dropped():
    declared = declare(t={**record(home=ref("A")), "$defs": {"A": record(city=STRING), "B": record(lost=STRING)}})
    assert "t(args?: { home?: { city?: string } })" in declared
    assert "lost" not in declared


def test_a_definition_used_twice_is_named_and_each_use_keeps_its_description():
    uses = record(home=ref("Address"), work={**ref("Address"), "description": "By day."})
    declared = declare(t={**uses, "$defs": {"Address": {**address("zip"), "description": "A place."}}})
    assert declared.startswith("/** A place. */ type $Address = { street?: string;")
    assert "{ home?: $Address; /** By day. */ work?: $Address }" in declared


def test_a_short_definition_is_repeated():
    declared = declare(t={**record(a=ref("Side"), b=ref("Side")), "$defs": {"Side": {"enum": ["l", "r"]}}})
    assert '{ a?: "l" | "r"; b?: "l" | "r" }' in declared


def test_a_recursive_root_is_named_and_still_needs_its_arguments():
    declared = declare(t={**record(next={"$ref": "#"}), "title": "linked list", "required": ["next"]})
    assert "type $LinkedList = { next: $LinkedList };" in declared
    assert "t(args: $LinkedList)" in declared


def test_tools_share_a_model():
    class Folder(BaseModel):
        name: str
        folders: list["Folder"]

    class Drive(BaseModel):
        label: str
        root: Folder
        is_removable: bool

    def one(folder: Folder) -> Drive: ...
    def every() -> list[Drive]: ...

    declared = declare_tools({"one": tool(one), "every": tool(every)})
    assert sorted(aliases(declared)) == ["$Drive", "$Folder"]
    assert "one(args: { folder: $Folder }): Promise<$Drive>" in declared


def test_different_definitions_of_one_name_stay_apart():
    def schema(last):
        return {**record(a=ref("Address"), b=ref("Address")), "$defs": {"Address": address(last)}}

    declared = declare(t=schema("zip"), u=schema("postcode"), v=schema("postcode"))
    assert aliases(declared) == ["$Address", "$Address_2"]
    assert re.search(r"type \$Address_2 = .*postcode", declared)
    assert "t(args?: { a?: $Address; b?: $Address })" in declared
    assert "v(args?: { a?: $Address_2; b?: $Address_2 })" in declared


def test_definitions_that_differ_only_in_what_they_refer_to_stay_apart():
    def schema(last):
        person = record(home=ref("Address"), work=ref("Address"), boss=ref("Person"))
        return {**ref("Person"), "$defs": {"Person": person, "Address": address(last)}}

    declared = declare(t=schema("zip"), u=schema("postcode"))
    person = re.search(r"u\(args\?: (\$\w+)\)", declared)[1]
    home = re.search(rf"type {re.escape(person)} = {{ home\?: (\$\w+)", declared)[1]
    assert re.search(rf"type {re.escape(home)} = .*postcode", declared)


@pytest.mark.parametrize(
    "reference",
    ["#/$defs/a~1b~0", "#/%24defs/a~1b~0", "#/$defs/list/anyOf/0", "#spot", "urn:part", "urn:root#/$defs/a~1b~0"],
)
def test_local_references_resolve(reference):
    definitions = {"a/b~": {**STRING, "$anchor": "spot"}, "list": {"anyOf": [{**STRING, "$id": "urn:part"}]}}
    assert "{ a?: string }" in declare(t={**record(a={"$ref": reference}), "$id": "urn:root", "$defs": definitions})


@pytest.mark.parametrize(
    "reference", ["#/$defs/none", "#/required/9", "#nowhere", "other.json#/properties/b", "urn:other", "#/$defs/Loop"]
)
def test_a_reference_that_leads_nowhere_is_unknown(reference):
    schema = {**record(a={"$ref": reference}, b=STRING), "required": ["b"], "$defs": {"Loop": ref("Loop")}}
    declared = declare(t=schema).replace("a?: $Loop", "a?: unknown")
    assert "{ a?: unknown; b: string }" in declared
    assert "= $Loop" not in declared


def test_a_cycle_through_no_member_is_cut():
    definitions = {"A": {"anyOf": [ref("B"), STRING]}, "B": {"anyOf": [ref("A"), {"type": "number"}]}}
    assert "type $A = unknown | number | string;" in declare(t={**record(a=ref("A")), "$defs": definitions})


def test_a_dictionary_that_holds_itself_is_a_recursive_type():
    schema = record()
    schema["properties"]["again"] = schema
    assert "type $Type = { again?: $Type };" in declare(t=schema)


class CountedSchema(dict):
    """Counts its readings, which measures work without a clock."""

    readings = 0

    def get(self, *arguments):
        CountedSchema.readings += 1
        return super().get(*arguments)


@pytest.mark.parametrize(
    "double",
    [
        lambda part: record(left=part(), right=part()),
        lambda part: {"allOf": [part(), part()]},
        lambda part: {"anyOf": [part(), {"items": part()}]},
        lambda part: {"type": ["array", "array"], "prefixItems": [part(), part()]},
    ],
)
@pytest.mark.parametrize("by_reference", [True, False])
def test_a_doubling_chain_costs_work_in_proportion_to_its_length(double, by_reference):
    def cost(length):
        links = {"0": STRING}
        for n in range(length):
            links[str(n + 1)] = CountedSchema(double(lambda n=n: ref(n) if by_reference else links[str(n)]))
        CountedSchema.readings = 0
        declared = declare(t={**record(chain=ref(length), kept=STRING), "$defs": links})
        assert "kept?: string" in declared
        return CountedSchema.readings, len(declared)

    (short_work, short_text), (long_work, long_text) = cost(200), cost(400)
    assert long_work < 2.2 * short_work
    assert long_text < 2.2 * short_text


def test_deep_nesting_keeps_every_field():
    schema = STRING
    for level in range(3000):
        schema = record(**{f"level{level}": schema})
    assert len(set(re.findall(r"level\d+", declare(t=schema)))) == 3000
