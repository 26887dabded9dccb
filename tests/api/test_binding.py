"""What Python adds to the library: the kinds of object it takes, and the tensors it makes."""

import contextlib
import itertools
import pickle
import sys
import threading
import time
import typing
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import tilewright as tw
from tilewright._calls import operation


@pytest.fixture
def q():
    return torch.randn(2, 4, 5, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["direct", "dispatched"])
def attend(request, q):
    """Attention on q, with any argument replaced. Needing a gradient forces the second route."""
    k = q.clone().requires_grad_(request.param == "dispatched")
    return lambda **changes: tw.attention(**{"q": q, "k": k, "v": q, **changes})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", None),
        ("q", [1.0]),
        ("q", 1.0),
        ("v", numpy.zeros((2, 4, 5, 8), numpy.float32)),
        ("mask", True),
        ("sinks", [0.0] * 4),
        ("alibi_slopes", 0.5),
        ("out", "out"),
        ("causal", None),
        ("causal", torch.tensor(True)),
        ("scale", "1"),
        ("scale", torch.tensor(1.0)),
        ("softcap", 1j),
        ("window", 3),
        ("window", (1.5, 0)),
        ("window", (None, 0)),
        ("batch_invariant", "yes"),
        ("return_lse", "no"),
        ("backend", 1),
    ],
)
def test_a_wrong_kind_of_object_is_named(attend, name, value):
    with pytest.raises(TypeError, match=f"^{name} must"):
        attend(**{name: value})


@pytest.mark.parametrize("name", ["q", "v", "mask", "out"])
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda x: x.to("meta"), id="meta"),
        pytest.param(lambda x: x.to_sparse(), id="sparse"),
        pytest.param(lambda x: torch.nested.as_nested_tensor(x, layout=torch.jagged), id="nested"),
        pytest.param(lambda x: x[None], id="rank-5"),
        pytest.param(lambda x: x.to(torch.complex64), id="complex"),
        pytest.param(lambda x: x.to(torch.uint8), id="uint8"),
        pytest.param(lambda x: x.to(torch.float8_e4m3fnuz), id="fnuz"),
    ],
)
def test_a_tensor_that_no_call_takes_is_named(attend, q, name, spoil):
    good = torch.zeros(2, 4, 5, 5) if name == "mask" else q.clone()
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        attend(**{name: spoil(good)})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", torch.tensor(1.0)),
        ("v", torch.tensor(1.0)),
        ("out", torch.zeros(1, 4, 5, 8)),
        ("window", (1, 2, 3)),
        ("window", (2**64, 0)),
        ("scale", 10**400),
        ("backend", "none such"),
    ],
    ids=["q", "v", "out", "three sides", "wide side", "scale", "backend"],
)
def test_a_wrong_value_is_named(attend, name, value):
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        attend(**{name: value})


@pytest.mark.parametrize("name", ["q", "v", "out"])
@pytest.mark.parametrize("skipped", [0, 1])
@pytest.mark.parametrize("kept", [lambda _: 0, lambda size: size - 1], ids=["freed", "shrunk"])
def test_a_tensor_that_reaches_past_its_storage_is_refused(attend, q, name, skipped, kept):
    view = torch.zeros(2 + skipped, *q.shape[1:])[skipped:]
    storage = view.untyped_storage()
    storage.resize_(kept(storage.nbytes()))
    with pytest.raises(ValueError, match=rf"^{name} spans \d+ bytes of its storage"):
        attend(**{name: view})


def test_a_parameter_that_only_one_language_declares_is_an_error():
    def merge_attention(out_a, lse_a, out_b, *, weight=1.0, backend=None): ...

    with pytest.raises(TypeError, match=r"only one .* declares \['lse_b', 'weight'\]"):
        operation()(merge_attention)


def test_calls_are_ordinary_functions():
    assert pickle.loads(pickle.dumps(tw.attention)) is tw.attention
    assert typing.get_type_hints(tw.attention)["softcap"] == float | None
    with pytest.raises(
        TypeError, match=r"^attention\(\) got an unexpected keyword argument 'sink'"
    ):
        tw.attention(None, None, None, sink=None)


def test_numbers_of_any_type_are_accepted(attend):
    wanted = attend(causal=True, scale=2.0, softcap=0.5, window=(2, 0))
    got = attend(causal=1, scale=2, softcap=numpy.float32(0.5), window=[numpy.int64(2), 0])
    assert torch.equal(got, wanted)


def test_lazily_negated_views_hold_their_true_values(attend, q):
    negated = torch.complex(q, q).conj().imag
    assert negated.is_neg()
    assert torch.equal(attend(v=negated), attend(v=-q))
    attend(out=negated)
    assert torch.equal(negated, attend())


def test_lazily_negated_caches_are_refused():
    k = torch.ones(1, 1, 8)
    k_cache, v_cache = (torch.zeros(1, 1, 1, 8, dtype=torch.cfloat).conj().imag for _ in range(2))
    with pytest.raises(ValueError, match=r"^k_cache is a lazily negated"):
        tw.write_kv_cache(k, k, k_cache, v_cache, torch.tensor([0]))


def test_a_subclass_that_wraps_other_tensors_works(attend, q):
    both = attend(v=TwoTensor(q, 2 * q))
    assert torch.equal(both.a, attend())
    assert torch.equal(both.b, attend(v=2 * q))


@pytest.mark.parametrize("value_dim", [8, 3])
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_a_new_output_follows_the_order_of_q(attend, q, order, value_dim):
    spaced = torch.empty_permuted((2, 4, 10, 8), order)[:, :, ::2].copy_(q)
    out = attend(q=spaced, v=q[..., :value_dim])
    assert out.permute(order).is_contiguous()


@pytest.mark.parametrize("value_dim", [8, 3])
def test_a_broadcast_query_gets_an_output_with_no_gaps(attend, q, value_dim):
    shared = q[:1].transpose(1, 2).contiguous().transpose(1, 2).expand_as(q)
    out, lse = attend(q=shared, v=q[..., :value_dim], return_lse=True)
    assert out.transpose(1, 2).is_contiguous()
    assert lse.is_contiguous()


def test_calls_keep_no_references(q):
    out, window = torch.empty_like(q), [1000, 0]
    watched = (q, out, window, window[0], q.dtype)
    before = list(map(sys.getrefcount, watched))
    tw.attention(q, q, q, out=out, window=window, return_lse=True)
    with contextlib.suppress(ValueError):
        tw.attention(q, q, q, out=out, window=window, softcap=-1.0)
    assert list(map(sys.getrefcount, watched)) == before
    results = list(map(weakref.ref, tw.attention(q, q, q, return_lse=True)))
    assert [result() for result in results] == [None, None]


def test_writes_bump_the_version_counter(attend, q):
    out, k_cache, v_cache = (torch.zeros_like(q) for _ in range(3))
    assert attend(out=out) is out
    tw.write_kv_cache(q[0], q[1], k_cache, v_cache, torch.arange(4))
    assert min(out._version, k_cache._version, v_cache._version) > 0
    assert q._version == 0


def test_inference_tensors_can_be_written(attend, q):
    with torch.inference_mode():
        assert torch.equal(attend(out=torch.empty_like(q)), attend())


def test_other_threads_run_during_a_cpu_call():
    q = torch.ones(1, 1, 1024, 64)
    out, finished = torch.empty_like(q), threading.Event()
    attention, turns, turns_in_a_call = tw.attention, 0, 0

    def work():
        nonlocal turns_in_a_call
        for _ in range(100):  # On a busy machine, the other thread may get no core during a call.
            before = turns
            attention(q, q, q, out=out, backend="reference")
            if (turns_in_a_call := turns - before) > 3:
                break
        finished.set()

    # With so long an interval, this thread gets the GIL back only when the other gives it up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        thread = threading.Thread(target=work)
        thread.start()
        while not finished.is_set():
            turns += 1
            time.sleep(0.001)
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert turns_in_a_call > 3


def test_one_openmp_runtime_is_loaded(attend):
    attend()
    mappings = Path("/proc/self/maps").read_text().splitlines()
    assert len({line.split()[-1] for line in mappings if "/libgomp.so" in line}) == 1


def test_supported_operators_can_be_forced_and_run_nothing(q):
    out = torch.zeros_like(q)
    found = tw.supported_operators(tw.attention, q, q, q, causal=True, out=out)
    assert not out.any()
    assert {choice.backend for choice in found} == {"cpu"}
    forced = tw.attention(q, q, q, causal=True, backend=found[0].name)
    assert torch.equal(forced, tw.attention(q, q, q, causal=True))
    with pytest.raises(TypeError, match=r"^call must"):
        tw.supported_operators(print, q)
