"""Fixtures that run each test on every device, and show which of our calls did the work."""

import pytest
import torch

import tilewright as tw


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
