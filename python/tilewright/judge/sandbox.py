"""Confines a child with Landlock and seccomp. Imports no torch, which would start threads.

Landlock and capabilities bind only the calling thread and those that it starts, so a child calls
`enter` while it has one thread. It then attaches to the device and the judge's buffers, and calls
`seal` before any code of the entry runs.
"""

import contextlib
import ctypes
import os
import struct
from dataclasses import dataclass
from pathlib import Path

import landlockpy
import seccompy
from landlockpy import AccessFS, AccessNet, Ruleset, Scope

from tilewright.judge.errors import JudgeError
from tilewright.judge.syscalls import filter_system_calls

ADVICE = "To run entries that you trust without confinement, pass --unconfined"

_OLDEST_ABI = 3  # Of Landlock. Before it, any file could be truncated.
_ABI_THAT_SCOPES_SIGNALS = 6

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
_OVERWRITE = AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_USE_DEVICE = AccessFS.READ_FILE | _OVERWRITE | AccessFS.IOCTL_DEV
_OWN = _READ | _OVERWRITE | AccessFS.REFER | AccessFS.REMOVE_DIR | AccessFS.REMOVE_FILE
_OWN |= AccessFS.MAKE_DIR | AccessFS.MAKE_REG | AccessFS.MAKE_SYM | AccessFS.MAKE_FIFO
_OWN |= AccessFS.MAKE_SOCK
_RIGHTS_OF_A_FILE = _USE_DEVICE | AccessFS.EXECUTE  # Landlock refuses the others on a file.

_PLAIN_DEVICES = [Path("/dev", name) for name in ("null", "zero", "full", "random", "urandom")]
_KERNEL_CONTROLS = ("/proc/sys/kernel/core_pattern", "/proc/sysrq-trigger")

_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1
_CAPABILITY_VERSION_3, _CAP_DAC_OVERRIDE = 0x20080522, 1

_libc = ctypes.CDLL(None, use_errno=True)
Rule = tuple[Path, AccessFS]


def require_support() -> None:
    """Raises JudgeError unless this kernel can confine an entry."""
    try:
        seccompy.arch()
        if landlockpy.abi_version() >= _OLDEST_ABI and seccompy.supported():
            return
        cause = "too old"
    except OSError as error:
        cause = error.strerror or str(error)
    needs = "Linux 6.2 or later with Landlock and seccomp, on x86-64 or Arm64"
    raise JudgeError(f"this system cannot confine an entry ({cause}): it takes {needs}. {ADVICE}")


@dataclass
class Sandbox:
    """All that a child may reach. A folder stands for everything beneath it."""

    scratch: list[Path]
    readable: list[Path]
    listable: list[Path]
    driver_files: list[Path]  # The accelerator's, in /dev.

    def enter(self) -> None:
        """Gives up the grader's files, root's powers, and signals to processes outside."""
        self._rules = [
            *((path, _OWN) for path in self.scratch),
            *((path, _READ) for path in self.readable),
            *((path, AccessFS.READ_DIR) for path in self.listable),
            *((path, _USE_DEVICE) for path in _PLAIN_DEVICES),
        ]
        while_attaching = []
        if self.driver_files:
            self._rules += [(path, _USE_DEVICE) for path in self.driver_files]
            self._rules += [(Path("/dev"), AccessFS.READ_DIR), (_thread_names(), _OVERWRITE)]
            while_attaching = [(Path("/dev/shm"), _OWN)]  # CUDA's IPC handles lead there.
        _drop_capabilities()
        _restrict(self._rules + while_attaching, Scope.SIGNAL)

    def seal(self) -> None:
        """Gives up shared memory, sockets, and every way out of the process group."""
        _restrict(self._rules, Scope.NONE)
        filter_system_calls(signals=landlockpy.abi_version() < _ABI_THAT_SCOPES_SIGNALS)


def _restrict(rules: list[Rule], scope: Scope) -> None:
    with Ruleset(handled_net=AccessNet.NONE, scoped=scope) as ruleset:
        for path, rights in rules:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                ruleset.allow_path(path, rights if path.is_dir() else rights & _RIGHTS_OF_A_FILE)
        ruleset.restrict()


def _thread_names() -> Path:
    """A folder that holds /proc/PID/task/TID/comm. cuInit fails unless it can write that file.

    The entry's own children call cuInit too, as in `nvcc -arch=native`, and only a rule for all of
    /proc covers them. That is safe unless it would let root write the kernel's settings.
    """
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):  # A container forbids this, and has done it already.
            _make_kernel_settings_read_only()
    if not any(os.access(path, os.W_OK) for path in _KERNEL_CONTROLS):
        return Path("/proc")
    os.open("/proc/self/task", os.O_PATH)  # Stays open: the rule lasts only as long as the inode.
    return Path("/proc/self/task")


def _make_kernel_settings_read_only() -> None:
    """In a mount namespace of this process's own."""
    _check(_libc.unshare(_CLONE_NEWNS))
    _check(_libc.mount(None, b"/proc", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None))
    read_only = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    for path in Path("/proc").iterdir():
        if not path.name.isdecimal() and not path.is_symlink():
            name = bytes(path)
            _check(_libc.mount(name, name, None, ctypes.c_ulong(_MS_BIND | _MS_REC), None))
            arguments = (_AT_FDCWD, name, _AT_RECURSIVE, read_only, ctypes.c_size_t(len(read_only)))
            _check(_libc.syscall(seccompy.syscall_nr("mount_setattr"), *arguments))


def _drop_capabilities() -> None:
    """All but the one with which root reads a Python environment that another user owns."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted, inheritable: low words, then high.
    _check(_libc.capget(header, sets))
    kept = sets[0] & (1 << _CAP_DAC_OVERRIDE)
    _check(_libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))


def _check(status: int) -> None:
    if status < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
