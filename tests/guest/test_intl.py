"""What `Intl` and the `toLocale…` methods honour equals Node, and the rest is refused by name."""

import json
import random
import subprocess
from datetime import datetime
from importlib.resources import files
from zoneinfo import ZoneInfo

import pytest
import tzdata

from guest.test_against_node import differences, some_of
from npm.programs import node

LOCALES = ["en-US", "en-GB", "en-CA", "sv-SE", "en", "sv", "EN-gb", "en-US-u-ca-gregory-nu-latn", "sv-u-ca-gregory"]
ZONES = sorted(set(files("tzdata").joinpath("zones").read_text().split()) - {"Factory"})
NAMED, NUMBERED, STYLES = ["long", "short", "narrow"], ["numeric", "2-digit"], ["full", "long", "medium", "short"]
ZONE_NAMES = ["short", "long", "shortOffset", "longOffset"]
YEAR_2050 = 2_556_144_000
CLOCK = {
    "hour12": [True, False],
    "hourCycle": ["h11", "h12", "h23", "h24"],
    "timeZone": ["America/New_York", "europe/london", "Asia/Kolkata", "US/Pacific", "+05:30", "-03", "-00:00", "GMT"],
}
DAY = {"weekday": NAMED, "era": NAMED, "year": NUMBERED, "month": NAMED + NUMBERED, "day": NUMBERED}
TIME = {"hour": NUMBERED, "minute": NUMBERED, "second": NUMBERED}
FINE = {"fractionalSecondDigits": [1, 2, 3], "timeZoneName": ZONE_NAMES}


def offset_in_tzdata(zone, second):
    with files("tzdata").joinpath(f"zoneinfo/{zone}").open("rb") as file:
        return datetime.fromtimestamp(second, ZoneInfo.from_file(file)).utcoffset().total_seconds()


@pytest.mark.slow
@pytest.mark.parametrize("years", [(0, YEAR_2050), (-4e9, 0), (YEAR_2050, 2e11)], ids=["1970-2050", "before", "after"])
async def test_every_zone_has_the_offsets_of_node(engine, years):
    rng = random.Random(1)
    cases = [[zone, rng.randrange(*map(int, years))] for zone in ZONES for _ in range(40)]
    function = """(timeZone, second) => {
        const wall = new Date(second * 1000).toLocaleString("sv-SE", {timeZone});
        return Date.parse(wall + "Z") / 1000 - second;
    }"""
    different = await differences(engine, function, cases)
    # A Node with another release of the zone data may differ, but only where we have what our release says.
    assert [found for found in different if json.loads(found[1]) != offset_in_tzdata(*found[0])] == []
    if subprocess.check_output([node(), "-p", "process.versions.tz"], text=True).strip() == tzdata.IANA_VERSION:
        assert different == []


@pytest.mark.slow
async def test_clocks_change_at_the_second(engine):
    function = """(timeZone, year) => {
        const {format} = new Intl.DateTimeFormat("en", {timeZone, timeZoneName: "longOffset"});
        const offset = (second) => format(second * 1000).split("GMT")[1];
        return [0, 6].map((month) => {
            let [low, high] = [Date.UTC(year, month) / 1000, Date.UTC(year, month + 6) / 1000];
            while (high - low > 1) {
                const middle = Math.floor((low + high) / 2);
                if (offset(middle) === offset(low)) low = middle; else high = middle;
            }
            return high;
        });
    }"""
    zones = ["America/New_York", "Europe/Dublin", "America/Nuuk", "America/Santiago", "Australia/Lord_Howe"]
    zones += ["Africa/Cairo", "Asia/Jerusalem", "Pacific/Chatham", "Antarctica/Troll", "America/Havana"]
    cases = [[zone, year] for zone in zones for year in (*range(1990, 2032), 2900, 200_000)]
    assert await differences(engine, function, cases) == []


@pytest.mark.slow
async def test_every_zone_has_the_names_of_node(engine):
    rng = random.Random(2)
    cases = [
        [
            rng.choice(LOCALES),
            rng.choice([zone, zone.upper()]),
            rng.choice(ZONE_NAMES[:2]),
            rng.randrange(-(10**9), YEAR_2050),
        ]
        for zone in ZONES
        for _ in range(8)
    ]
    function = """(locale, timeZone, timeZoneName, second) => {
        const formatter = new Intl.DateTimeFormat(locale, {timeZone, timeZoneName});
        return [formatter.format(second * 1000), formatter.resolvedOptions().timeZone];
    }"""
    assert await differences(engine, function, cases) == []


def date_cases(rng, count):
    kinds = [DAY, TIME, DAY | TIME, DAY | TIME | FINE, TIME | FINE, {"dateStyle": STYLES, "timeStyle": STYLES}]
    kinds += [{"weekday": NAMED} | TIME | FINE, {"dateStyle": STYLES, "timeStyle": STYLES, "era": NAMED}]
    for _ in range(count):
        far = rng.choice([-864 * 10**13, 864 * 10**13, rng.randint(-(10**14), 10**14)])
        time = rng.choice([far, rng.randint(0, 2**41), rng.randint(0, 2**41), 43_200_000 * rng.randint(0, 50_000)])
        yield [time, rng.choice(LOCALES), some_of(rng, **CLOCK, **rng.choice(kinds))]


def has_a_gap(options):
    """Say whether the options ask for a field without one that it leans on. Only these may be refused."""
    needs = [({"era"}, "year"), ({"fractionalSecondDigits"}, "minute"), ({"hour", "second"}, "minute")]
    needs += [({"year", "day"}, "month"), ({"weekday", "year"}, "day"), ({"weekday", "month"}, "day")]
    needs += [({"minute"}, "hour"), ({"second"}, "hour")]
    return any(given <= options.keys() and needed not in options for given, needed in needs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "(f => [f.format(time), f.formatToParts(time), f.resolvedOptions()])(new Intl.DateTimeFormat(locale, options))",
        *(f"new Date(time).toLocale{kind}String(locale, options)" for kind in ("", "Date", "Time")),
    ],
)
async def test_dates_are_written_as_in_node(engine, use):
    cases = list(date_cases(random.Random(use), 3000))
    different = await differences(engine, f"(time, locale, options) => {use}", cases)
    assert [found for found in different if found[1] != "RangeError" or not has_a_gap(found[0][2])] == []


def number_options(rng):
    options = some_of(
        rng,
        style=["decimal", "percent", "currency", "currency"],
        currency=["USD", "eur", "GBP", "JPY", "SEK", "CAD", "CHF", "KWD", "XYZ"],
        currencyDisplay=["symbol", "narrowSymbol", "code"],
        signDisplay=["auto", "never", "always", "exceptZero", "negative"],
        useGrouping=[True, False, "auto", "always", "min2"],
    )
    halves = ["halfCeil", "halfFloor", "halfExpand", "halfTrunc", "halfEven"]
    groups = [
        {"minimumFractionDigits": range(4), "maximumFractionDigits": range(6)},
        {"minimumSignificantDigits": range(1, 5), "maximumSignificantDigits": range(1, 8)},
        {"roundingMode": ["ceil", "floor", "expand", "trunc", *halves], "trailingZeroDisplay": ["stripIfInteger"]},
        {"minimumIntegerDigits": range(1, 7)},
    ]
    for group in rng.sample(groups, rng.randint(0, 3)):
        options |= some_of(rng, **group)
    if options.get("style") != "percent" and rng.random() < 0.4:
        return options | {"notation": "compact"} | some_of(rng, compactDisplay=["short", "long"])
    return options | some_of(rng, currencySign=["accounting"])


def some_number(rng):
    special = [
        "NaN",
        "Infinity",
        "-Infinity",
        "-0",
        "0",
        "999999",
        "999.5",
        "1e21",
        "5e-324",
        "1000",
        "1e6",
        "0.5",
        "2.5",
    ]
    usual = round(rng.uniform(-1, 1) * 10 ** rng.randint(-3, rng.choice([4, 18])), rng.randint(0, 6))
    return rng.choice(
        [["Number", rng.choice(special)], ["BigInt", str(rng.randint(-(10**25), 10**25))], ["String", f"{usual:.20f}"]]
        + [["Number", str(usual)]] * 4
    )


@pytest.mark.slow
async def test_numbers_are_written_as_in_node(engine):
    rng = random.Random(3)
    cases = [[*some_number(rng), rng.choice(LOCALES), number_options(rng)] for _ in range(5000)]
    function = """(type, text, locale, options) => {
        const [value, f] = [globalThis[type](text), new Intl.NumberFormat(locale, options)];
        return [f.format(value), value.toLocaleString(locale, options), f.formatToParts(value), f.resolvedOptions()];
    }"""
    assert await differences(engine, function, cases) == []


@pytest.mark.slow
async def test_every_currency(engine):
    codes = subprocess.check_output([node(), "-p", "Intl.supportedValuesOf('currency').join(' ')"], text=True).split()
    displays = ("symbol", "narrowSymbol")
    cases = [[locale, code, display] for locale in LOCALES[:4] for code in codes for display in displays]
    function = """(locale, currency, currencyDisplay) =>
        (-1234.5678).toLocaleString(locale, {style: "currency", currency, currencyDisplay})"""
    assert await differences(engine, function, cases) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "letters",
    [
        [*"aAbB019 _-.", "10", "007", "⁰"],
        [*"aAeEoOáàåäÄöÖøØæÆœéêôüÜṻộyvwz", "e\u0301"],
        [*"sSßdDđðlLłŁ'\u2019\"“ \xa0.…\u2013\u200b\0"],
        [*"иИйЙеёяαΑάσςאبệộơşğıİ中文王한글😀👍€→a"],
    ],
    ids=["ascii", "accents", "variants", "scripts"],
)
async def test_text_is_ordered_as_in_node(engine, letters):
    rng = random.Random(4)
    choices = {"numeric": [True], "sensitivity": ["base", "accent", "case", "variant"], "ignorePunctuation": [True]}
    cases = []
    for _ in range(1000):
        few = rng.sample(letters, 6)
        texts = ["".join(rng.choices(few, k=rng.randint(0, 3))) for _ in range(12)]
        cases.append([texts, rng.choice(LOCALES), some_of(rng, **choices, caseFirst=["upper", "lower", "false"])])
    function = """(texts, locale, options) => {
        const collator = new Intl.Collator(locale, options);
        texts.sort(collator.compare);
        const signs = texts.map((text, at) => text.localeCompare(texts.at(at - 1), locale, options));
        return [texts, signs, collator.resolvedOptions()];
    }"""
    assert await differences(engine, function, cases) == []


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ('new Date().toLocaleString("en", {timeZone: "Mars/Olympus"})', ["Mars/Olympus", "IANA"]),
        ('new Date().toLocaleString("en", {timeZone: "UTC\\0"})', ["Unknown time zone"]),
        ('new Date().toLocaleString("en", {timezone: "Asia/Tokyo"})', ["timezone", "timeZone"]),
        ('new Intl.DateTimeFormat(["de-DE", "en"])', ["de-DE", "en-US, en-GB, en-CA or sv-SE"]),
        ('new Intl.DateTimeFormat("en", {timeZoneName: "longGeneric"})', ["longGeneric", '"shortOffset"']),
        ('new Intl.DateTimeFormat("en").format("2026-03-01")', ["Invalid time value", "new Date(text)"]),
        ('(1).toLocaleString("en", {style: "unit", unit: "byte"})', ["style", '"percent"']),
        ('(1).toLocaleString("en", {style: "percent", notation: "compact"})', ["notation", "decimals"]),
        ("new Intl.DateTimeFormat().formatRange(0, 1)", ["format()"]),
        ('"ก".localeCompare("a", "en")', ["ก", "code point"]),
    ],
)
async def test_what_is_not_honoured_is_refused_by_name(engine, code, words):
    result = await engine.run(f"try {{ {code} }} catch (error) {{ return `${{error}}` }}")
    assert result.value.startswith("RangeError")
    assert [word for word in words if word not in result.value] == []


async def test_without_arguments_the_methods_know_no_locale(engine):
    code = (
        '[(1234.5).toLocaleString(), new Date(0).toLocaleString(), "a".localeCompare("B"), [1000, 2].toLocaleString()]'
    )
    assert (await engine.run(code)).value == ["1234.5", "01/01/1970, 12:00:00 AM", 1, "1000,2"]


async def test_options_that_change_between_calls_are_read_again(engine):
    code = """const options = {hour: "numeric"};
        const hourIn = (timeZone) => new Date(0).toLocaleString("en-GB", Object.assign(options, {timeZone}));
        return ["Asia/Tokyo", "UTC"].map(hourIn)"""
    assert (await engine.run(code)).value == ["09", "00"]


async def test_a_column_of_dates_reads_its_options_once(engine):
    async def fuel(count, call):
        code = f"for (let day = 0; day < {count}; day++) new Date(day * 864e5).{call}"
        return (await engine.run(code)).usage.fuel

    call = 'toLocaleString("en-US", {timeZone: "America/New_York"})'
    first, many = await fuel(1, call) - await fuel(0, call), await fuel(5000, call)
    assert many / 5000 < first / 20
