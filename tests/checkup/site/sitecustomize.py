"""Makes two slow operators pose as ones that have never run, in every process of a command.

MOCK_FAULT lists their faults, as PLACE=FAULT. A place is an operation, "selftest", "search" (the
tuner's race) or "epilogue" (a gemm with an activation). A fault is hang, crash, raise or wrong.

With MOCK_START=fork, a worker inherits torch, whose import is most of what it costs.
"""

import multiprocessing
import os
import signal
import sys
import time

NAME, GEMM = NAMES = ("cpu.baseline", "cpu.baseline.96x384x512")
FAULTS = dict(word.split("=") for word in os.environ.get("MOCK_FAULT", "").split())


def misbehave(fault, result=None):
    if fault == "hang":
        time.sleep(3600)
    elif fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "raise":
        raise RuntimeError("invalid configuration")
    elif fault == "wrong" and result is not NotImplemented:
        (result[0] if isinstance(result, tuple) else result).fill_(100)


def mock_operation(operation, native):
    names = [name for role, name, _ in native["fields"] if role != "output"]

    def call(function):
        def mocked(*values):
            result = function(*values)
            if values[-1] in NAMES:
                has_epilogue = operation == "gemm" and values[names.index("activation")]
                misbehave(
                    FAULTS.get("epilogue" if has_epilogue else "", FAULTS.get(operation)), result
                )
            return result

        return mocked

    def list_operators(*values):
        found = native["list_operators"](*values)
        return [each | {"never_run": each["name"] in NAMES} for each in found]

    def search(copies, settings, is_right, peer):
        if is_right(GEMM):
            misbehave(FAULTS.get("search"))
        return native["search"](copies, settings, is_right, peer)

    mocks = {name: call(native[name]) for name in ("direct", "run")}
    return native | mocks | {"list_operators": list_operators, "search": search}


def install():
    from tilewright._native import library

    operations, devices, selftest = library.operations(), library.devices(), library.selftest

    def mock_selftest(gpu, form):
        misbehave(FAULTS.get("selftest") if form == NAME else None)
        return selftest(gpu, form)

    library.operations = lambda: {
        name: mock_operation(name, each) for name, each in operations.items()
    }
    library.devices = lambda: [devices[0] | {"never_run": NAMES}]
    library.selftest = mock_selftest
    context = multiprocessing.get_context(os.environ["MOCK_START"])
    multiprocessing.get_context = lambda _method=None: context


if "resource_tracker" not in " ".join(sys.orig_argv):  # It need not wait for torch.
    install()
