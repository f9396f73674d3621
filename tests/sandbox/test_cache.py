"""Compiled machine code, in the cache or in the package, is used only if it is trusted and intact."""

import os
import pwd
import re
import shutil
import signal
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import pytest
import wasmtime

import toolweave_sandbox
from toolweave import Engine, StartError
from toolweave_sandbox.host import launching
from toolweave_sandbox.process import module

MAPPED_TOOL = """
import psutil
from toolweave import tool

@tool
def mapped() -> list[str]:
    children = psutil.Process().children(recursive=True)
    return [region.path for child in children for region in child.memory_maps() if ".cwasm" in region.path]
"""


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


def test_a_user_with_no_home_gets_a_cache_that_cannot_be_made(monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(NotADirectoryError):
        launching.cache_folder().mkdir(parents=True)


def test_the_supervisor_needs_no_temporary_folder():
    # Nothing is writable in some containers, and then `gettempdir` raises.
    code = "import tempfile; del tempfile.gettempdir; import toolweave_sandbox.process.worker"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_compiler_that_is_killed_is_named_as_the_cause(cache, monkeypatch):
    monkeypatch.setattr(wasmtime.Module, "serialize", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(module.GuestUnavailable, match="killed by signal 9"):
        load(cache)
    assert list(cache.iterdir()) == []


@pytest.fixture
def installed(cache, tmp_path, monkeypatch):
    """A copy in the tiny guest's package, altered so that a test can tell it from a fresh one."""
    (package := tmp_path / "package").mkdir()
    monkeypatch.setattr(module, "GUEST", module.GUEST.rename(package / "guest.wasm"))
    path = module.install_guest()
    mode = path.stat().st_mode
    path.chmod(0o600)
    path.write_bytes(planted := DAMAGE["altered"](path.read_bytes()))
    path.with_suffix(".crc").write_bytes(module._checksum(planted))
    path.chmod(mode)
    return path


def test_the_copy_in_the_package_comes_first_and_needs_no_cache(cache, installed):
    assert load(cache) == b"tampered"
    assert not cache.exists()


def test_everyone_can_read_the_copy_whatever_the_umask(installed):
    shutil.rmtree(installed.parent)
    before = os.umask(0o077)
    try:
        module.install_guest()
    finally:
        os.umask(before)
    modes = [path.stat().st_mode & 0o777 for path in (installed.parent, installed, installed.with_suffix(".crc"))]
    assert modes == [0o755, 0o444, 0o644]


def test_the_copy_of_an_earlier_release_is_ignored_and_then_removed(cache, installed):
    module.GUEST.write_bytes(module.GUEST.read_bytes().replace(b"original", b"upgraded"))
    assert load(cache) == b"upgraded"
    path = module.install_guest()
    assert set(path.parent.iterdir()) == {path, path.with_suffix(".crc")}


def link_in_place_of(path):
    path.symlink_to(path.rename(path.with_name("moved")))


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 4321, -1)


FAULTS = {
    "its group can write it": (lambda path: path.chmod(0o1464), "written by others"),
    "anyone can write it": (lambda path: path.chmod(0o1446), "written by others"),
    "its group can write its folder": (lambda path: path.parent.chmod(0o775), "written by others"),
    "a stranger owns it": (give_away, "belongs to neither"),
    "a stranger owns its folder": (lambda path: give_away(path.parent), "belongs to neither"),
    "it is a link": (link_in_place_of, "symbolic links"),
    "its folder is a link": (lambda path: link_in_place_of(path.parent), "is a link"),
    "it has no sticky bit": (lambda path: path.chmod(0o444), "sticky bit"),
    "it is damaged": (lambda path: path.with_suffix(".crc").write_text("0" * 8), "damaged"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_copy_that_cannot_be_trusted_is_passed_over(cache, installed, name):
    spoil, reason = FAULTS[name]
    spoil(installed)
    assert load(cache) == b"original"
    with pytest.raises(module.GuestUnavailable, match=reason):
        module.check_installed_guest()


def test_the_owner_of_the_package_is_trusted(cache, installed):
    for path in (installed, installed.parent, installed.parent.parent):
        give_away(path)
    assert load(cache) == b"tampered"


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_a_copy_that_a_script_wrote_is_not_loaded(cache, installed, monkeypatch, is_replaced):
    files = {f"compiled/{path.name}": b64encode(path.read_bytes()).decode() for path in installed.parent.iterdir()}
    if is_replaced:
        # As for root, who may replace a file that is read-only.
        installed.chmod(0o1644)
    else:
        shutil.rmtree(installed.parent)
    code = (
        'for (const [path, content] of Object.entries(inputs)) await tools.write({path, content, encoding: "base64"})'
    )
    async with Engine(workspace=module.GUEST.parent) as engine:
        assert (await engine.run(code, inputs=files)).ok
    assert b"tampered" in installed.read_bytes()
    assert load(cache) == b"original"


def test_the_copy_needs_no_optional_instruction(installed):
    def needed(machine_code):
        # Wasmtime lists each setting by its name, the tag of a boolean, and its value.
        return re.findall(rb"(has_\w+)\x02\x01", machine_code)

    assert needed(wasmtime.Module(module._new_engine(), module.GUEST.read_bytes()).serialize())
    assert not needed(installed.read_bytes())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("is_compiled", "source"), [(True, "/toolweave_sandbox/compiled/"), (False, "/memfd:")])
def test_the_real_guest_runs_where_there_is_no_cache(tmp_path, is_compiled, source):
    ignored = shutil.ignore_patterns("compiled")
    shutil.copytree(Path(toolweave_sandbox.__file__).parent, tmp_path / "toolweave_sandbox", ignore=ignored)
    (tmp_path / "tools.py").write_text(MAPPED_TOOL)

    def toolweave(*arguments):
        settings = os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": os.devnull}
        command = [sys.executable, "-m", "toolweave", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)

    if is_compiled:
        assert toolweave("compile").returncode == 0
    assert toolweave("compile", "--check").returncode == (0 if is_compiled else 1)
    ran = toolweave("run", "--tools", "tools.py", "-e", "return tools.mapped()")
    assert source in ran.stdout, ran.stderr
