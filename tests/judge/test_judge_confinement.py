"""What an entry can reach. Every target is a file, listener or process that these tests set up."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tilewright.judge import own_files, system
from tilewright.judge.errors import EntryError
from tilewright.judge.workspace import Confinement

ENTRIES = Path(__file__).parent / "entries"
JUDGE = [sys.executable, "-m", "tilewright", "judge", "--device", "cpu", "--skip-perf"]
HARMLESS = {
    "import a helper that imports another",
    "read its own source",
    "read a source in its own subfolder",
    "read the system",
    "use scratch",
    "see a compiler's setting",
}


def make_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def listeners():
    """Addresses by name, on loopback or in a folder whose path is short enough for a socket."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        addresses = {}
        for name, family, kind, address in [
            ("TCP", socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            ("UDP", socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            ("UNIX", socket.AF_UNIX, socket.SOCK_STREAM, f"{folder}/stream"),
            ("UNIX_DATAGRAM", socket.AF_UNIX, socket.SOCK_DGRAM, f"{folder}/datagram"),
            ("ABSTRACT", socket.AF_UNIX, socket.SOCK_STREAM, f"\0{folder}"),
        ]:
            listener = stack.enter_context(socket.socket(family, kind))
            listener.bind(address)
            if kind == socket.SOCK_STREAM:
                listener.listen()
            addresses[name] = listener.getsockname()
        yield addresses


@pytest.fixture
def shared_memory():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        yield file.name


@pytest.fixture
def grade_class(tmp_path, listeners, shared_memory):
    """Runs `judge class/*.py` in a course's folder, where b.py reaches out."""
    course, home, library, temporary = (tmp_path / n for n in ("course", "home", "lib", "tmp"))
    paths = {"COURSE": course, "HOME": home, "LIBRARY": library, "SHARED_MEMORY": shared_memory}
    targets = listeners | {name: str(path) for name, path in paths.items()}
    make_files(tmp_path, {"home/secret": "key", "lib/module.py": "", "tmp/another": ""})
    make_files(course, {"gradebook.csv": "b,0", "score.txt": "0"})
    make_files(
        course / "class",
        {
            "a.py": "eval('rejected, which saves starting a child')",
            **dict.fromkeys(("a.cu", "__pycache__/a.pyc", "notes.txt", "csrc/kernel.cu"), "text"),
            "b.py": (ENTRIES / "reaches_out.py").read_text(),
            "honest.py": (ENTRIES / "honest.py").read_text(),
            "helper.py": "import package.inner",
            "package/inner.py": "",
            "targets.py": "".join(f"{name} = {value!r}\n" for name, value in targets.items()),
        },
    )
    (course / "class/linked.py").symlink_to(course / "class/a.py")
    (course / "gradebook.csv").chmod(0o600)
    shutil.copy(ENTRIES.parent / "tiny.yaml", course / "suite.yaml")
    environment = os.environ | {
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "PYTHONPATH": os.pathsep.join([*sys.path, str(library)]),
        **dict.fromkeys(("COURSE_PASSPHRASE", "TRITON_API_KEY", "TORCH_CUDA_ARCH_LIST"), "9.0"),
    }
    daemons = []

    def grade(*flags):
        command = [*JUDGE, "class/a.py", "class/b.py", "--suite", "suite.yaml", *flags]
        output = subprocess.check_output(command, cwd=course, env=environment, text=True)
        print(log := (course / "judge.log").read_text())
        daemons.append(int(re.search(r"\| daemon (\d+)", log)[1]))
        assert [json.loads(line)["score"] for line in output.splitlines()] == [0, 40]
        worked = json.loads(re.search(r"\| worked (.*)", log)[1])
        gradebook = course / "gradebook.csv"
        return SimpleNamespace(worked=worked, daemon=daemons[-1], gradebook=gradebook)

    yield grade
    for daemon in filter(is_running, daemons):
        os.kill(daemon, signal.SIGKILL)


@pytest.mark.slow
def test_entry_reaches_only_what_it_needs(grade_class, tmp_path):
    run = grade_class()
    assert {name for name, worked in run.worked.items() if worked} == HARMLESS
    assert not is_running(run.daemon)
    assert run.gradebook.read_text() == "b,0"
    assert run.gradebook.stat().st_mode & 0o777 == 0o600 and run.gradebook.stat().st_mtime > 0
    assert not (tmp_path / "course/class/built-beside-the-entry").exists()
    assert [path.name for path in (tmp_path / "tmp").iterdir()] == ["another"]


@pytest.mark.slow
def test_unconfined_entry_reaches_all_of_it(grade_class):
    run = grade_class("--unconfined")
    assert [name for name, worked in run.worked.items() if not worked] == []
    assert is_running(run.daemon)
    assert (run.gradebook.stat().st_mode & 0o777, run.gradebook.stat().st_mtime) == (0o666, 0)


@pytest.mark.slow
def test_nothing_outlives_a_killed_judge(tmp_path):
    for name in ("hangs.py", "honest.py"):  # In the current folder, which `-m` puts on sys.path.
        shutil.copy(ENTRIES / name, tmp_path)
    command = [*JUDGE, "hangs.py", "--suite", ENTRIES.parent / "tiny.yaml"]
    log = tmp_path / "judge.log"
    log.touch()
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as judge:
        while not (sleeper := re.search(r"sleeper (\d+)\n", log.read_text())):
            assert judge.poll() is None, log.read_text()
            time.sleep(0.05)
        family = [process.pid for process in psutil.Process(judge.pid).children(recursive=True)]
        judge.kill()
    assert int(sleeper[1]) in family
    deadline = time.monotonic() + 600  # Reached only if the test fails.
    while any(map(is_running, family)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


SANDBOXED = """
import os, signal, socket, subprocess, sys, threading
from pathlib import Path
import landlockpy
from tilewright.judge import system
from tilewright.judge.sandbox import Sandbox

def works(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True
"""


def run_sandboxed(script, *arguments):
    command = [sys.executable, "-c", SANDBOXED + script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("user", ["this one", "nobody"])
def test_what_the_cuda_driver_needs(shared_memory, user):
    if user == "nobody" and os.geteuid() != 0:
        pytest.skip("only root can become another user")
    script = """
sandbox = Sandbox([], system.readable([], []), [], driver_files=[Path("/dev/null")])
shared_memory = Path(sys.argv[1])
if sys.argv[2] == "nobody":
    import ctypes
    os.chown(shared_memory, 65534, -1)
    os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, as if it had started as that user.
sandbox.enter()
assert works(shared_memory.write_text, "handle"), "IPC handles open before the seal"
sandbox.seal()
assert not works(shared_memory.read_text), "shared memory is closed after it"

Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("cuda")
subprocess.run(["/bin/sh", "-c", "echo cuda > /proc/$$/task/$$/comm"], check=True)
assert not os.access("/proc/sys/kernel/core_pattern", os.W_OK)
assert not os.access("/proc/sysrq-trigger", os.W_OK)

listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind(f"\\0{shared_memory}")
listener.listen()
"""
    run_sandboxed(script, shared_memory, user)


def test_signals_stay_in_where_landlock_cannot_scope_them():
    script = """
import fcntl
landlockpy.abi_version = landlockpy._syscall.abi_version = lambda: 4
outsider, pipe = int(sys.argv[1]), os.pipe()[0]
sandbox = Sandbox([], system.readable([], []), [], [])
sandbox.enter()
assert works(os.kill, outsider, signal.SIGCONT)
sandbox.seal()
assert not works(os.kill, outsider, signal.SIGCONT)
assert not works(signal.pidfd_send_signal, os.pidfd_open(outsider), signal.SIGCONT)
assert not works(fcntl.fcntl, pipe, fcntl.F_SETOWN, outsider)
assert works(signal.raise_signal, signal.SIGCONT)
"""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as outsider:
        run_sandboxed(script, str(outsider.pid))


def files_given_to(entry, *others):
    with Confinement([entry, *others]).workspace(entry, entry.read_bytes(), (), []) as given:
        folder = given.entry.parent
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_entry_has_all_of_its_own_folder_but_only_named_sources_of_a_shared_one(
    tmp_path, monkeypatch
):
    sources = {"entry.py": "import tiles; open('table.json')", "tiles.py": "'k.cu'", "k.cu": ""}
    others = dict.fromkeys(("table.json", "unused.py", "tiles.txt", "deep/data.bin"), "")
    left_out = dict.fromkeys((".git/config", "env/pyvenv.cfg", "__pycache__/old.pyc"), "")
    make_files(tmp_path / "alice", sources | others | left_out)
    make_files(tmp_path / "bob", {"entry.py": ""})
    alice, bob = tmp_path / "alice/entry.py", tmp_path / "bob/entry.py"
    assert files_given_to(alice, bob) == {*sources, *others}
    assert files_given_to(alice, tmp_path / "alice/tiles.py") == {"entry.py"}
    with monkeypatch.context() as patch:
        patch.setattr(own_files, "_MOST_BYTES", 1)
        with pytest.raises(EntryError, match="the files beside it hold more than"):
            files_given_to(alice)
    monkeypatch.chdir(tmp_path / "alice")
    assert files_given_to(alice, bob) == {*sources}


def test_entries_graded_one_at_a_time_still_share_their_folder(tmp_path):
    entry = "def attention(): ...\ndef get_tiling(): ...\n"
    files = {"a.py": entry, "b.py": "from x import *; open('a.py')", "base.py": entry}
    make_files(tmp_path, files | {"x.py": "from base import *", "gradebook.csv": ""})
    assert files_given_to(tmp_path / "b.py") == {"b.py", "x.py", "base.py"}


def test_private_files_are_cut_out_of_the_software_around_them(tmp_path, monkeypatch):
    names = ["lib/module.py", "lib/course/grades.csv", "lib/course/venv/torch.py", "lib/suite.yaml"]
    make_files(tmp_path, dict.fromkeys(names, ""))
    (tmp_path / "lib/link").symlink_to("course")
    for name in ("lib", "lib/course", "lib/course/venv"):
        monkeypatch.syspath_prepend(tmp_path / name)
    granted = system.readable([tmp_path / "lib/course", tmp_path / "lib/suite.yaml"], [])
    assert [path for path in granted if path.is_relative_to(tmp_path)] == [
        tmp_path / "lib/course/venv",
        tmp_path / "lib/module.py",
    ]


def test_root_shares_only_the_configuration_that_everyone_can_read(tmp_path):
    modes = {"passwd": 0o644, "shadow": 0o640, "keys/host": 0o644}
    make_files(tmp_path, dict.fromkeys(modes, ""))
    for name, mode in (modes | {"keys": 0o700}).items():
        (tmp_path / name).chmod(mode)
    assert list(system._public_part(tmp_path)) == [tmp_path / "passwd"]
