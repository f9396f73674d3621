"""The cache of compiled machine code is used only if it is private and intact."""

import pytest
import wasmtime

from toolweave import Engine, StartError
from toolweave_sandbox.host import launching
from toolweave_sandbox.process import module


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache for a tiny guest, since the real one takes seconds to compile."""
    guest = tmp_path / "guest.wasm"
    guest.write_bytes(wasmtime.wat2wasm('(module (memory (export "m") 1) (data (i32.const 0) "original"))'))
    monkeypatch.setattr(module, "GUEST", guest)
    return tmp_path / "compiled"


def load(cache):
    engine, guest = module.load_guest(cache)
    store = wasmtime.Store(engine)
    return wasmtime.Instance(store, guest, []).exports(store)["m"].read(store, 0, 8)


def test_the_guest_is_compiled_once_into_a_private_folder(cache):
    assert load(cache) == b"original"
    (compiled,) = cache.glob("*.cwasm")
    written = compiled.stat()
    assert load(cache) == b"original"
    assert compiled.stat().st_mtime_ns == written.st_mtime_ns
    assert cache.stat().st_mode & 0o777 == 0o700


DAMAGE = {
    "empty": lambda code: b"",
    "cut short": lambda code: code[: len(code) // 2],
    "altered": lambda code: code.replace(b"original", b"tampered"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_corrupt_file_is_replaced(cache, name):
    load(cache)
    (compiled,) = cache.glob("*.cwasm")
    intact = compiled.read_bytes()
    compiled.write_bytes(DAMAGE[name](intact))
    assert load(cache) == b"original"
    assert [file.read_bytes() for file in cache.glob("*.cwasm")] == [intact]


def test_a_file_that_others_could_write_is_replaced(cache):
    load(cache)
    (compiled,) = cache.glob("*.cwasm")
    compiled.write_bytes(planted := DAMAGE["altered"](compiled.read_bytes()))
    compiled.with_suffix(".crc").write_bytes(module._checksum(planted))
    assert load(cache) == b"tampered"
    compiled.chmod(0o666)
    assert load(cache) == b"original"


@pytest.mark.parametrize("fault", ["group", "others", "link", "file"])
def test_a_folder_that_is_not_private_is_not_used(cache, tmp_path, fault):
    if fault == "link":
        (tmp_path / "elsewhere").mkdir(mode=0o700)
        cache.symlink_to(tmp_path / "elsewhere")
    elif fault == "file":
        cache.touch()
    else:
        cache.mkdir()
        cache.chmod(0o770 if fault == "group" else 0o707)
    assert load(cache) == b"original"
    assert list(tmp_path.rglob("*.cwasm")) == []


async def test_a_supervisor_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setattr(launching, "_PROGRAM", "import absent_module")
    with pytest.raises(StartError, match="absent_module"):
        async with Engine():
            pass
