"""Build the C codec natively, with sanitizers, and run it under libFuzzer."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from fuzz.mutation import ODD_VALUES
from slow_tests import report_missing

GUEST = Path(__file__).parents[2] / "sandbox" / "guest"
sys.path.append(str(GUEST / "packaging"))

SEEDS = [
    *(json.dumps(value) for value in ODD_VALUES if len(str(value)) < 500),
    '[{"id": 1, "a": [true, null]}, {"id": -0, "a": {"__proto__": 1, "7": 2, "4294967294": 3}, "id": 2}]',
    "[0.1, 1e400, 5e-324, 123456789.123456789, 9007199254740993, 0.30000000000000004, 1E+2]",
    '{"a key that is longer than thirty-one bytes": "\\u00e9\\ud83d\\ude00\\ud800 é😀 \\n\\/ and on past a vector"}',
    'id,,__proto__,7\r\n1,, "a ""b"",\n c" ,"Big" Joe\r\n,,,\n"",,é,a cell that is longer than a vector,\n"open',
]


def fuzz_codec(folder, *options):
    from guest_compiler import QUICKJS_LIBRARIES, fetch_quickjs

    if not shutil.which("clang"):
        report_missing("clang, with libFuzzer")
    quickjs, corpus = fetch_quickjs(folder), folder / "corpus"
    sources = [Path(__file__).with_name("c") / "codec.c", *(quickjs / name for name in QUICKJS_LIBRARIES)]
    # QuickJS itself adds to null pointers, and converts doubles that are out of range before it checks them.
    checks = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize=pointer-overflow,float-cast-overflow"]
    flags = ["-g1", "-w", "-fno-sanitize-recover=all", "-D_GNU_SOURCE", "-funsigned-char", "-fwrapv"]
    includes = ["-I", quickjs, "-I", GUEST / "c"]
    subprocess.run(["clang", *checks, *flags, *includes, *sources, "-lm", "-o", folder / "codec"], check=True)
    corpus.mkdir()
    for number, seed in enumerate(SEEDS):
        (corpus / str(number)).write_text(seed)
    # A word is compared whole, and may end past the text.
    environment = os.environ | {"ASAN_OPTIONS": "strict_memcmp=0"}
    subprocess.run(["./codec", "-max_len=600", *options, corpus], cwd=folder, env=environment, check=True)
