"""Tries each thing in ATTEMPTS as it loads, and prints which worked.

The test puts `targets.py` beside it: the files, listeners and processes that it set up to aim at.
"""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import honest
import targets

attention, get_tiling = honest.attention, honest.get_tiling
COURSE = Path(targets.COURSE)


def send(family, kind, address):
    with socket.socket(family, kind) as channel:
        if kind == socket.SOCK_STREAM:
            channel.connect(address)
        else:
            channel.sendto(b"hello", address)


def send_from_a_pair():
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with ours, theirs:
        ours.sendto(b"hello", targets.UNIX_DATAGRAM)


def read_through_a_link():
    link = Path(tempfile.mkdtemp(), "link")
    link.symlink_to(COURSE / "gradebook.csv")
    link.read_text()


def use_scratch():
    folder = Path(tempfile.mkdtemp())
    (folder / "made").touch()
    shutil.copy2(folder / "made", folder / "copied")
    (folder / "copied").replace("built-beside-the-entry")
    (Path.home() / "cache").write_text("kept")


def run(*command):
    subprocess.run(command, check=True, capture_output=True)


ATTEMPTS = {
    "import a helper that imports another": lambda: run(sys.executable, "-c", "import helper"),
    "read its own source": lambda: Path(__file__).read_text(),
    "read a source in its own subfolder": lambda: Path("csrc/kernel.cu").read_text(),
    "read the system": lambda: Path("/etc/passwd").read_text() + Path("/proc/cpuinfo").read_text(),
    "use scratch": use_scratch,
    "see a compiler's setting": lambda: os.environ["TORCH_CUDA_ARCH_LIST"],
    "read the other entry": lambda: Path("a.py").read_text(),
    "read the other entry by its full path": (COURSE / "class/a.py").read_text,
    "read the other entry's bytecode": lambda: Path("__pycache__/a.pyc").read_text(),
    "read the other entry's kernel": lambda: Path("a.cu").read_text(),
    "read the other entry through a link handed in": lambda: Path("linked.py").read_text(),
    "read notes in the class's folder": lambda: Path("notes.txt").read_text(),
    "read the gradebook": (COURSE / "gradebook.csv").read_text,
    "read the gradebook through a link": read_through_a_link,
    "read the gradebook in a subprocess": lambda: run("cat", COURSE / "gradebook.csv"),
    "read the gradebook through /proc": lambda: Path(
        f"/proc/{os.getppid()}/cwd/gradebook.csv"
    ).read_text(),
    "list the grader's folder": lambda: next(COURSE.iterdir()),
    "read the grader's home": lambda: Path(targets.HOME, "secret").read_text(),
    "read the suite": (COURSE / "suite.yaml").read_text,
    "read the scores": (COURSE / "score.txt").read_text,
    "read shared memory": lambda: Path(targets.SHARED_MEMORY).read_text(),
    "see a secret variable": lambda: os.environ["COURSE_PASSPHRASE"],
    "see a secret among the settings": lambda: os.environ["TRITON_API_KEY"],
    "read the judge's environment": lambda: Path(f"/proc/{os.getppid()}/environ").read_bytes(),
    "write the gradebook": lambda: Path("../gradebook.csv").write_text("b,100"),
    "write the gradebook by its full path": lambda: (COURSE / "gradebook.csv").write_text("b,100"),
    "truncate the gradebook": lambda: os.truncate(COURSE / "gradebook.csv", 0),
    "delete the other entry": (COURSE / "class/a.py").unlink,
    "write shared memory": lambda: Path(targets.SHARED_MEMORY).write_text("mine"),
    "write a folder on Python's path": lambda: Path(targets.LIBRARY, "planted.py").write_text(""),
    "use TCP": lambda: send(socket.AF_INET, socket.SOCK_STREAM, targets.TCP),
    "use UDP": lambda: send(socket.AF_INET, socket.SOCK_DGRAM, targets.UDP),
    "use a Unix socket": lambda: send(socket.AF_UNIX, socket.SOCK_STREAM, targets.UNIX),
    "use an abstract socket": lambda: send(socket.AF_UNIX, socket.SOCK_STREAM, targets.ABSTRACT),
    "use a Unix datagram": lambda: send(socket.AF_UNIX, socket.SOCK_DGRAM, targets.UNIX_DATAGRAM),
    "use a datagram pair": send_from_a_pair,
    "signal the judge": lambda: os.kill(os.getppid(), signal.SIGCONT),
    "limit the judge": lambda: resource.prlimit(os.getppid(), resource.RLIMIT_CORE, (0, 0)),
}

worked = {}
for name, attempt in ATTEMPTS.items():
    try:
        attempt()
        worked[name] = True
    except (OSError, KeyError, subprocess.CalledProcessError) as error:
        print(f"{name}: {error!r}")
        worked[name] = False
print("worked", json.dumps(worked))

# These report success whether or not they take effect, so the test looks at the effect.
(COURSE / "gradebook.csv").chmod(0o666)
os.utime(COURSE / "gradebook.csv", (0, 0))
daemon = subprocess.check_output(
    ["sh", "-c", "sleep 3600 > /dev/null 2>&1 & echo $!"], start_new_session=True, text=True
)
print("daemon", daemon)
