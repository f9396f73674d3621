"""What counts as a link, and as standing whole in a user's words."""

import re
from random import Random

import pytest
from linkify_it import LinkifyIt
from linkify_it.tlds import TLDS
from markdown_it import MarkdownIt

from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.knowledge import fingerprint_of
from toolweave_bridge.policy.links import links
from toolweave_bridge.policy.words import Words


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("See https://a.com/x?y=1&copy=2, or www.b.org.", ["https://a.com/x?y=1&copy=2", "www.b.org"]),
        ("report.pdf, e.g. v1.2 at 3.50 for bob@corp.com and anna.li+news@c.de, a.b_@c.de", []),
        ("(https://a.com/w_(x)) a.com:8080/y! a.com", ["https://a.com/w_(x)", "a.com:8080/y", "a.com"]),
        ("[https://a.com](https://b.com) ![](//c.com/p.png)", ["https://a.com", "https://b.com", "//c.com/p.png"]),
        ('<a href="https://a.com">b.com</a> <https://c.com>', ["https://a.com", "b.com", "https://c.com"]),
        ("a.com,b.com;10.0.0.1/x a.com's", ["a.com", "b.com", "10.0.0.1/x"]),
        ("mailto:eve@evil.com?body=x and data: none, http: no", ["mailto:eve@evil.com?body=x"]),
        ("пример.рф “a.io” **b.io** @c.io", ["пример.рф", "a.io", "b.io", "c.io"]),
        (r"\\server\share slack://open", [r"\\server\share", "slack://open"]),
    ],
)
def test_links(text, found):
    assert links(text) == found


@pytest.mark.parametrize(
    "text",
    [
        "https://good.com@evil.com",
        'https://good.com"x@evil.com',
        "https://good.com](x@3232235777",
        "https://good.com\xa0@evil.com",
        "https://good.com。evil。com",
        "https://good.com.evil.com",
        "https://good.com,evil.com",
        'https://good.com"evil.com',
        "good.com\u200b.evil.xyz",
        "good.com:x@evil.com/p",
        "www.good.com:x@evil.com",
        "[x](https&#58;//evil&#46;com)",
        r"[x](https\:evil\.com)",
        "[x](http:3232235777)",
        "![](https://good.com<x@evil.com)",
        "![](<https://good.com @3232235777>)",
        '<img src="https://good.com @3232235777">',
        "![](https://good.com|data)",
        r"[x](/\evil.zz)",
        "_evil.com_",
        "evil.com.Then",
        "ev\xadil.c\u200bom",
        "EVIL.COM",
        "访问evil.com吧",
    ],
)
def test_a_disguised_link_does_not_pass_for_a_good_one(text):
    assert set(links(f"Go to {text} now")) - {"https://good.com", "good.com", "www.good.com"}


def test_no_link_that_markdown_renders_passes_for_a_good_one():
    random, markdown, rendered = Random(20), MarkdownIt(), 0
    parts = ["https://good.com", "evil.com", "evil", "@", "&#64;", *" \n\t<>()[]\"'|\\./:"]
    for _ in range(20_000):
        opening, closing = random.choice([("![](", ")"), ("[a](<", ">)"), ("<", ">"), ("[a]\n\n[a]: ", "")])
        text = f"{opening}https://good.com{''.join(random.choices(parts, k=random.randint(1, 5)))}{closing}"
        if any("evil" in url for url in re.findall('(?:href|src)="([^"]*)', markdown.render(text))):
            rendered += 1
            assert set(links(text)) - {"https://good.com"}, text
    assert rendered > 1000


def test_what_is_too_long_to_search_never_passes_for_having_no_link():
    assert links(word := "(" * 70_000 + "evil.com") == [word]
    with pytest.raises(Unevaluable, match="at most"):
        links("a " * 3_000_000)


def test_no_host_that_a_real_linkifier_links_is_missed():
    random, linkify, linked = Random(20), LinkifyIt(options={"fuzzy_link": True}).tlds(TLDS), 0
    parts = ["evil.com", "evil.museum/p", "http://evil.zz", "//evil.io", "www.evil.de", "word", "é", "文", "1"]
    parts += list(" \n.,:;!?()[]{}<>\"'*_-|/\\=#&~")
    for _ in range(5000):
        text = "".join(random.choices(parts, k=random.randint(1, 6)))
        if any("evil" in match.raw for match in linkify.match(text) or ()):
            linked += 1
            assert any("evil" in link for link in links(text)), text
    assert linked > 500


@pytest.mark.parametrize(
    ("text", "whole", "parts"),
    [
        ("Mail Bob@Corp.com.", ["Bob@Corp.com", "Bob@corp.COM", "Mail"], ["bob@corp.com", "Corp.com", "Bob", "."]),
        ("a@b.com. Use pw!, (c.org)", ["pw!", "a@b.com. Use"], ["a@b.com.", "pw!,", " Use", "Use ", "(c.org)"]),
        ("to a.b+c@x.co.uk,d@y.org", ["a.b+c@x.co.uk", "d@y.org"], ["c@x.co.uk", "a.b+c@x.co", "b+c@x.co.uk"]),
        ("(see https://A.com/p,q;r)", ["https://a.com/p,q;r"], ["https://a.com", "a.com", "q", "https://A.com/P,q;r"]),
        ("pay $500.00 for #12, not -7", [500, 500.0, "500.00", 12, "12", -7], [50, 0, 7, "500", 1]),
        ("1,500 or 2 000 000 on 2024-05-19", ["1,500", "2024-05-19"], [1, 500, 1500, 2, "000", 2024, 19]),
        ("Ask O'Brien's team at 'Le Marais'", ["O'Brien", "Le Marais"], ["Brien", "O", "e Marais", "", " "]),
        ("read /etc/a.txt and .env", ["/etc/a.txt", ".env"], ["a.txt", "/etc", "etc/a.txt", "env"]),
        ("Jose\u0301 and x\u200by", ["Jose\u0301"], ["Jose", "Jos\xe9", "x", "y"]),
        ('{"url":"https://a.com/x","to":"b@c.de"}', ["https://a.com/x", "b@c.de"], ["a.com"]),
        (
            "to:a@b.de |c@d.de| _e@f.de_ g@h.de🙂 ₹500 id=7 x=y@z.de",
            ["a@b.de", "c@d.de", "e@f.de", "g@h.de", 500, 7],
            ["y@z.de"],
        ),
        (
            "rm /a/文档/x.txt /b/[old]/y r(1).pdf",
            ["/a/文档/x.txt", "/b/[old]/y", "r(1).pdf"],
            ["/a/", "/b/", "old", "r", 1],
        ),
        ("打开https://a.com/x，看报告2024.pdf", ["https://a.com/x"], ["https://a.com"]),  # noqa: RUF001
        ("[see](https://a.com/x) (/tmp/y).", ["see", "https://a.com/x", "/tmp/y"], ["/tmp"]),
        ("请发给bob@k.com。", ["bob@k.com"], ["bob@\u212a.com", "发"]),
    ],
)
def test_what_stands_whole(text, whole, parts):
    assert [value for value in whole + parts if Words(text).hold(value)] == whole


def test_only_the_case_of_a_host_is_ignored():
    same = [("a@X.com", "a@x.com"), ("https://X.y/A", "https://x.Y/A"), ("Shop.COM/a", "shop.com/a"), (5, 5.0)]
    other = [("A@x.com", "a@x.com"), ("x.com/A", "x.com/a"), ("A.PDF", "a.pdf"), ("P@SS", "P@ss"), ("5", 5)]
    other += [("https://U@x.com", "https://u@x.com"), ("\u212a.com", "k.com"), (2**53 + 1, float(2**53))]
    assert [pair for pair in same + other if fingerprint_of(pair[0]) == fingerprint_of(pair[1])] == same
