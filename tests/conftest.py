"""Fixtures that run each test on every device, and hooks that get past a crash or a hang."""

import os
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

# Threads that spin make each small operation take milliseconds when the cores are shared.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from harness import LEDGER, device_error
from quick import quick_selection

import tilewright as tw
from tilewright.stress.watchdog import watchdog

pytest.register_assert_rewrite("execution", "not_finite", "refusals")

# Seconds in one call after which a GPU test counts as hung. Raise it under compute-sanitizer.
PATIENCE = float(os.environ.get("TILEWRIGHT_TEST_PATIENCE", "45"))
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
CASUALTIES = "casualties.txt"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.fixture(params=["dense", "packed", pytest.param("paged", marks=pytest.mark.paged)])
def kind(request):
    return request.param


@pytest.fixture(params=["packed", pytest.param("paged", marks=pytest.mark.paged)])
def ragged_kind(request):
    return request.param


def record(monkeypatch, *names):
    """The name, arguments and keywords of each call."""
    seen = []

    def watch(name, call):
        def watched(*args, **kwargs):
            seen.append((name, args, kwargs))
            return call(*args, **kwargs)

        return watched

    for name in names:
        monkeypatch.setattr(tw, name, watch(name, getattr(tw, name)))
    return seen


@pytest.fixture
def calls(monkeypatch):
    return record(monkeypatch, "attention", "varlen_attention", "paged_attention")


@pytest.fixture
def products(monkeypatch):
    return record(monkeypatch, "moe", "grouped_gemm")


@pytest.fixture(autouse=True)
def ledger(request, tmp_path_factory):
    """Passes each operator's outcomes on to the summary, and ends the process if a GPU hangs."""
    base = tmp_path_factory.getbasetemp()
    LEDGER.casualties = (base.parent if IS_WORKER else base) / CASUALTIES
    LEDGER.suspect, LEDGER.outcomes = request.node.originalname, []
    if LEDGER.suspect in LEDGER.retired():
        pytest.skip("another case of this test has crashed or hung")

    def give_up():
        LEDGER.retire(f"hung in {request.node.nodeid}")
        with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print(f"\n{LEDGER.suspect} hung in {request.node.nodeid}", file=sys.stderr, flush=True)
        os._exit(1)

    on_gpu = request.node.get_closest_marker("gpu")
    with watchdog(PATIENCE, give_up) if on_gpu else nullcontext():
        yield
        error = device_error()
    if error and LEDGER.suspect:
        LEDGER.retire(f"crashed ({error}) in {request.node.nodeid}")
    if not error and torch.cuda.memory_reserved() > 1 << 32:
        torch.cuda.empty_cache()  # Other workers share the GPU.
    request.node.user_properties.append(("operators", LEDGER.outcomes))
    request.node.user_properties.append(("casualties", str(LEDGER.casualties)))


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the CPU's costliest cases")
    parser.addoption(
        "--full", action="store_false", dest="quick", default=False, help="undo --quick"
    )


@pytest.hookimpl(trylast=True)  # After -k and -m, so that a narrow selection runs whole.
def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        items[:] = quick_selection(items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_runtest_logfinish(nodeid):
    """Every later test in a lost context would fail too, and bury the cause."""
    if error := device_error():
        if IS_WORKER:
            os._exit(1)  # pytest-xdist starts another worker, with a new context.
        pytest.exit(f"{nodeid} lost the CUDA context: {error}", returncode=1)


def pytest_terminal_summary(terminalreporter, config):
    if config.option.quick:
        terminalreporter.line("A quick run. --full adds any slow tests and mixes of parameters.")
    counts, files = Counter(), set()
    for report in terminalreporter.stats.get("", []):
        if getattr(report, "when", None) == "teardown":
            properties = dict(report.user_properties)
            counts.update(map(tuple, properties.get("operators", [])))
            files.add(properties.get("casualties"))
    if counts:
        terminalreporter.section("cases by operator")
    for name in sorted({name for name, _ in counts}):
        wrong = f", {counts[name, False]} WRONG" if counts[name, False] else ""
        terminalreporter.line(f"{name}: {counts[name, True]} right{wrong}")
    for file in map(Path, files - {None}):
        if file.exists():
            terminalreporter.section("left out after a crash or a hang", red=True)
            first = {line.split()[0]: line for line in reversed(file.read_text().splitlines())}
            terminalreporter.line("\n".join(reversed(first.values())))
