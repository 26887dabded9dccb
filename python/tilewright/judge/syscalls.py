"""A seccomp filter for what Landlock leaves open: sockets, files' metadata and other processes."""

import errno
import os
import socket

import seccompy
from seccompy import Action, ArgCmp, CmpOp, Filter, FilterFlag
from seccompy.syscalls import AARCH64_SYSCALLS, X86_64_SYSCALLS

_REFUSED = """
    socket socketpair io_uring_setup add_key request_key keyctl
    shmget shmat shmctl msgget msgsnd msgrcv msgctl semget semop semtimedop semctl mq_open mq_unlink
    unshare setns bpf perf_event_open userfaultfd syslog fanotify_init inotify_add_watch
"""
# These succeed and do nothing, since honest tools give up if they fail: ninja puts each job in a
# process group of its own, and a copy of a file sets its mode. So no process can leave the group
# that the judge freezes and kills, slow the reference down, or touch a file that it cannot open.
_IGNORED = """
    setsid setpgid setpriority ioprio_set
    chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat utimensat
    setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat
    file_setattr
"""
_IGNORED_UNLESS_ON_ITSELF = "sched_setaffinity sched_setscheduler sched_setparam sched_setattr"
_SIGNALS_BY_PROCESS_ID = "kill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"

_INT = 0xFFFFFFFF  # The kernel ignores the upper half of an argument that is an int.
_SOCKET_TYPE = 0xF
_SIGIO_OWNER_SETTERS = {"fcntl": (8, 15), "ioctl": (0x8901, 0x8902)}  # F_SETOWN, and its kin.


def filter_system_calls(*, signals: bool) -> None:
    """Holds every thread of this process, and all that it starts. Cannot be undone.

    With `signals`, only this process can be signalled. That is for an older kernel's Landlock.
    """
    known = X86_64_SYSCALLS if seccompy.arch() == "x86_64" else AARCH64_SYSCALLS
    # Unknown numbers, such as a later kernel's or the x32 ABI's, do not exist. Without SPEC_ALLOW,
    # some kernels turn speculative stores off, which would slow the entry but not the reference.
    rules = Filter(Action.ERRNO | errno.ENOSYS, flags=FilterFlag.TSYNC | FilterFlag.SPEC_ALLOW)

    # The first rule that matches a call decides it.
    # The CUDA driver listens on a Unix socket as it starts, and looks for MPS on another. Only
    # these two types must connect before they send, and there is nothing to connect to.
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        unix = [ArgCmp(0, CmpOp.EQ, socket.AF_UNIX), ArgCmp(1, CmpOp.MASKED_EQ, kind, _SOCKET_TYPE)]
        rules.allow("socket", args=unix)
        rules.allow("socketpair", args=unix)
    rules.errno("connect", errno.ENOENT)

    # Path.touch() creates its file only if stamping that path with the present time fails.
    rules.errno("utimensat", errno.EPERM, args=[ArgCmp(1, CmpOp.NE, 0), ArgCmp(2, CmpOp.EQ, 0)])
    rules.errno("prlimit64", errno.EPERM, args=[ArgCmp(0, CmpOp.NE, 0), ArgCmp(2, CmpOp.NE, 0)])
    for name in _IGNORED_UNLESS_ON_ITSELF.split():
        rules.errno(name, 0, args=[ArgCmp(0, CmpOp.NE, 0)])
    if signals:
        _keep_signals_in(rules)

    refused, ignored = _REFUSED.split(), _IGNORED.split()
    for name in known:
        if name in refused or name in ignored:
            rules.errno(name, errno.EPERM if name in refused else 0)
        else:
            rules.allow(name)
    rules.load()


def _keep_signals_in(rules: Filter) -> None:
    for name in _SIGNALS_BY_PROCESS_ID.split():
        rules.errno(name, errno.EPERM, args=[ArgCmp(0, CmpOp.NE, os.getpid())])
    for name in ("tkill", "pidfd_send_signal"):
        rules.errno(name, errno.EPERM)
    for name, commands in _SIGIO_OWNER_SETTERS.items():
        for command in commands:
            rules.errno(name, errno.EPERM, args=[ArgCmp(1, CmpOp.MASKED_EQ, command, _INT)])
