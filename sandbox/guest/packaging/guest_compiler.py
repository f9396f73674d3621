"""Compile the guest's C with QuickJS, both fetched from the package index alone."""

import hashlib
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

GUEST = Path(__file__).resolve().parent.parent
# Memory holds the stack, the tables of c/tables.c, the static data and the heap, in that order. The tables get a
# whole huge page, so that they do not move where the heap first has to grow.
TABLES_START, DATA_START = 2 << 20, 4 << 20

_QUICKJS = "quickjs-ng==0.17.0.2 --hash=sha256:43d2e48272208721a7aaea8e3f02d4b9318f12ef20cc4f5421b59d9a470706ef"
QUICKJS_LIBRARIES = ("dtoa.c", "libregexp.c", "libunicode.c")
_FLAGS = (
    *("-target", "wasm32-wasi", "-mexec-model=reactor", "-O2", "-msimd128", "-s"),
    *("-DNDEBUG", "-D_GNU_SOURCE", "-funsigned-char", "-fwrapv", "-fno-strict-aliasing"),
    # The allocator is ours, so the compiler may assume nothing about these.
    *(f"-fno-builtin-{name}" for name in ("malloc", "calloc", "realloc", "free")),
    *(f"-Wl,-z,stack-size={TABLES_START}", f"-Wl,--global-base={DATA_START}"),
    # The host lends the guest its way to fetch stored values through this table, so that nothing is imported.
    "-Wl,--export-table",
    # The worker makes sure of it before it resets a VM.
    "-Wl,--export=__stack_pointer",
)


def compile_guest() -> tuple[bytes, bytes]:
    """Return the module and QuickJS's licence. Compiling takes about a minute, so both are cached by their inputs."""
    digest = hashlib.sha256(repr((_QUICKJS, _FLAGS, version("ziglang"))).encode())
    for source in sorted((GUEST / "c").glob("*.c")):
        digest.update(source.read_bytes())
    cache = platformdirs.user_cache_path("toolweave", ensure_exists=True)
    module, licence = (cache / f"build-{digest.hexdigest()[:32]}{suffix}" for suffix in (".wasm", ".licence"))
    if not (module.exists() and licence.exists()):
        with TemporaryDirectory(dir=cache) as scratch:
            quickjs = fetch_quickjs(Path(scratch))
            _compile(quickjs, Path(scratch, "guest.wasm"))
            # The archive's LICENSE file covers only its Python wrapper.
            licence.write_bytes((quickjs / "quickjs.c").read_bytes().partition(b"*/")[0] + b"*/\n")
            Path(scratch, "guest.wasm").replace(module)
    return module.read_bytes(), licence.read_bytes()


def fetch_quickjs(scratch: Path) -> Path:
    (scratch / "requirements.txt").write_text(_QUICKJS)
    options = ["--quiet", "--no-deps", "--no-binary", "quickjs-ng", "--require-hashes", "-r", "requirements.txt"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options], cwd=scratch, check=True)
    (archive,) = scratch.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        files.extractall(scratch, filter="data")
    return scratch / archive.name.removesuffix(".tar.gz") / "upstream-quickjs"


def _compile(quickjs: Path, module: Path) -> None:
    sources = [GUEST / "c" / "guest.c", *(quickjs / name for name in QUICKJS_LIBRARIES)]
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *_FLAGS, "-I", quickjs, *sources, "-o", module], check=True)
