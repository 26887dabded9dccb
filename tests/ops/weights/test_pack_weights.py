"""Packing keeps every true value, from each layout of checkpoint, and refuses the rest by name."""

import copy
import math
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cases import BF16, E4M3, E5M2, FP16, FP32, FP64
from schemes import SCHEMES, checkpoint, depth, each_scheme, fullest_schemes
from torch._subclasses import FakeTensorMode

import tilewright as tw
from tilewright import _packing
from tilewright.testing import Scheme
from tilewright.testing.memory import guarded

E8M0, U8, I32 = torch.float8_e8m0fnu, torch.uint8, torch.int32


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def assert_holds(weights, stored):
    assert_same(weights.dequantize(FP64), stored.true_values())


@pytest.mark.parametrize("rows", [(1,), (37,), (3, 5), (0,), (0, 4)], ids=str)
@each_scheme
def test_true_values(device, scheme, rows):
    k = depth(scheme, 262)
    stored = checkpoint((*rows, k), scheme, device)
    weights = stored.pack()
    assert_holds(weights, stored)
    assert (weights.shape, weights.group_size) == ((*rows, k), scheme.group_size(k))
    assert (weights.format, weights.device.type) == (scheme.format, device.type)
    for dtype in (FP16, BF16, FP32):
        assert_same(weights.dequantize(dtype), stored.true_values().float().to(dtype))


def test_known_values():
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2], dtype=U8)
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    e2m1 = torch.tensor([[*sizes, *(-x for x in sizes)] * 2])
    int4 = tw.pack_weights(codes, torch.tensor([[0.5]]), format="int4")
    assert int4.dequantize().tolist() == [[x / 2 for x in range(-8, 8)] * 2]
    mxfp4 = tw.pack_weights(codes, torch.tensor([[129]], dtype=U8), format="mxfp4")
    assert_same(mxfp4.dequantize(), 4 * e2m1)
    nvfp4 = tw.pack_weights(codes, torch.full((1, 2), 3).to(E4M3), format="nvfp4", global_scale=0.5)
    assert_same(nvfp4.dequantize(), 1.5 * e2m1)


def test_the_bytes_are_those_of_the_cpp_packer(device):
    """weights_test.cpp packs the same checkpoint, and reads the same file."""

    def pattern(count, first):
        return ((torch.arange(first, first + count, device=device) ** 2 * 7 // 3) % 251).to(U8)

    codes = pattern(2 * 3 * 48, 0).view(2, 3, 48)
    int4 = tw.pack_weights(
        codes,
        pattern(18, 100).view(2, 3, 3).half(),
        format="int4",
        zeros=pattern(18, 200).view(2, 3, 3) % 16,
        g_idx=torch.stack([torch.arange(96, device=device) * step % 96 // 32 for step in (5, 7)]),
    )
    nvfp4 = tw.pack_weights(
        codes[0, :, :24],
        (pattern(9, 300).view(3, 3) % 64).view(E4M3),
        format="nvfp4",
        global_scale=pattern(3, 400).float(),
    )
    lines = [
        f"{w.format}.{name} {bytes(tensor.flatten().view(U8).tolist()).hex()}"
        for w in (int4, nvfp4)
        for name, tensor in w.tensors().items()
    ]
    assert lines == (Path(__file__).parent / "data" / "packed.inc").read_text().splitlines()[1:-1]


def test_the_layout_that_kernels_rely_on():
    k = torch.arange(32)
    for part in (k % 16, k // 16):  # A code is too small for all of k.
        codes = (part[0::2] | part[1::2] << 4).to(U8)[None]
        words = tw.pack_weights(codes, torch.ones(1, 1), format="int4").codes.view(I32)[0]
        for t, word in enumerate(words.tolist()):
            pairs = [(word >> 4 * j & 15, word >> 4 * j + 16 & 15) for j in range(4)]
            assert pairs == [(part[2 * t + 8 * j], part[2 * t + 8 * j + 1]) for j in range(4)]


@pytest.mark.parametrize("dtype", [FP64, E4M3, E5M2, E8M0], ids=str)
def test_scales_keep_their_type(dtype):
    stored = checkpoint((5, 64), "int4-32")
    stored = replace(stored, scales=(torch.rand(5, 2, dtype=FP64) + 1).to(dtype))
    weights = stored.pack()
    assert weights.scales.dtype == dtype
    assert_holds(weights, stored)
    assert_holds(pickle.loads(pickle.dumps(weights)), stored)


@pytest.mark.parametrize("shape", [None, (), (1,), (5,), (3, 1), (1, 5), (3, 5)], ids=str)
def test_global_scales(shape):
    scale = 0.375 if shape is None else torch.rand(shape)
    stored = replace(checkpoint((3, 5, 48), "nvfp4"), global_scale=scale)
    assert_holds(stored.pack(), stored)
    assert_same(stored.pack().expert(2).dequantize(FP64), stored.true_values()[2])


def test_any_strides_and_no_shared_memory():
    stored = checkpoint((2, 6, 64), "int4-rows-zeros")
    for layout in ("column_major", "every_other_column", "misaligned"):
        names = ("codes", "scales", "zeros")
        views = {name: guarded(getattr(stored, name), layout) for name in names}
        weights = tw.pack_weights(**views, format="int4")
        for view in views.values():
            view.zero_()
        assert_holds(weights, stored)
        assert all(tensor.is_contiguous() for tensor in weights.tensors().values())


@each_scheme
def test_at_most_a_twentieth_larger_than_a_checkpoint(scheme):
    stored = checkpoint((64, 1024), scheme)
    size = stored.codes.nbytes + stored.scales.nbytes
    size += 0 if stored.zeros is None else stored.zeros.nbytes // 2
    size += 0 if stored.g_idx is None else stored.g_idx.nbytes
    assert size <= stored.pack().nbytes <= 1.05 * size


def words_of(nibbles, order=range(8)):
    """int32 words along the last dimension, whose nibble i holds the element order[i] of eight."""
    eights = nibbles.long().unflatten(-1, (-1, 8))
    return sum(eights[..., source] << 4 * i for i, source in enumerate(order)).to(I32)


def nibbles_of(stored):
    return torch.stack((stored.codes & 15, stored.codes >> 4), dim=-1).flatten(-2)


def as_gptq(stored, v2=False):
    qzeros = words_of((stored.zeros.mT.long() - (0 if v2 else 1)) % 16)
    qweight = words_of(nibbles_of(stored)).mT.contiguous()
    return {"qweight": qweight, "scales": stored.scales.mT.contiguous(), "qzeros": qzeros}


def as_awq(stored):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    qweight, qzeros = (words_of(x.mT, order) for x in (nibbles_of(stored), stored.zeros))
    return {"qweight": qweight, "scales": stored.scales.mT.contiguous(), "qzeros": qzeros}


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(_packing, "_SLICE", 16 * 256)


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("experts", [(), (2,)], ids=str)
@pytest.mark.parametrize("group", [32, 128, -1])
@pytest.mark.parametrize(("shuffled", "v2"), [(False, False), (True, False), (True, True)])
def test_gptq(device, shuffled, v2, group, experts):
    stored = checkpoint((*experts, 40, 256), Scheme("int4", group, True, shuffled), device)
    weights = tw.PackedWeights.from_gptq(**as_gptq(stored, v2), g_idx=stored.g_idx, v2=v2)
    assert_holds(weights, stored)


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("experts", [(), (2,)], ids=str)
@pytest.mark.parametrize("group", [32, 128, -1])
def test_awq(device, group, experts):
    stored = checkpoint((*experts, 40, 256), Scheme("int4", group, zeros=True), device)
    assert_holds(tw.PackedWeights.from_awq(**as_awq(stored)), stored)


def test_a_symmetric_gptq_layer_in_order_keeps_only_codes_and_scales():
    stored = checkpoint((8, 128), "int4-64-zeros")
    stored.zeros.fill_(8)
    tensors = as_gptq(stored)
    assert (tensors["qzeros"] == 0x77777777).all()
    for qzeros in (tensors["qzeros"], None):
        given = tensors | {"qzeros": qzeros, "g_idx": torch.arange(128) // 64}
        weights = tw.PackedWeights.from_gptq(**given)
        assert list(weights.tensors()) == ["codes", "scales"]
        assert_holds(weights, stored)


def test_a_slice_of_one_word():
    stored = checkpoint((8, 128), Scheme("int4", 128, zeros=True))
    tensors = as_gptq(stored)
    tensors["qzeros"] = tensors["qzeros"].repeat(2, 2).T[:1, :1]
    assert_holds(tw.PackedWeights.from_gptq(**tensors), stored)


@fullest_schemes
def test_copies(scheme):
    stored = checkpoint((2, 5, 64), scheme)
    weights = tw.pack_weights(**vars(stored))
    rebuilt = tw.PackedWeights(weights.format, weights.k, **weights.tensors())
    for other in (copy.deepcopy(weights), pickle.loads(pickle.dumps(weights)), rebuilt):
        assert_holds(other, stored)
        assert (other.codes.data_ptr() == weights.codes.data_ptr()) == (other is rebuilt)
    moved = weights.to("meta")
    assert (moved.shape, moved.nbytes) == (weights.shape, weights.nbytes)
    assert all(tensor.is_meta for tensor in moved.tensors().values())
    assert moved.dequantize(BF16).shape == weights.shape
    with pytest.raises(TypeError, match=r"^device"):
        weights.to(FP16)
    with pytest.raises(ValueError, match=r"^dtype"):
        weights.dequantize(I32)


@pytest.mark.gpu
@fullest_schemes
def test_to_a_gpu_and_back(scheme):
    stored = checkpoint((2, 5, 64), scheme)
    assert_holds(stored.pack().to("cuda").to("cpu"), stored)


@fullest_schemes
def test_tensors_with_no_memory(scheme):
    stored = checkpoint((2, 5, 64), scheme)
    wanted = {name: (x.shape, x.dtype) for name, x in stored.pack().tensors().items()}
    mode = FakeTensorMode()
    for convert in (lambda x: x.to("meta"), mode.from_tensor):
        given = {k: convert(v) if torch.is_tensor(v) else v for k, v in vars(stored).items()}
        with mode if convert == mode.from_tensor else torch.no_grad():
            weights = tw.pack_weights(**given)
        assert {name: (x.shape, x.dtype) for name, x in weights.tensors().items()} == wanted


def zeros(*shape_and_dtype, device="cpu"):
    return torch.zeros(shape_and_dtype[:-1], device=device).to(shape_and_dtype[-1])


# The weights are [8, 128]. A tuple is the shape and type of a tensor.
BAD_VALUES = [
    ("int4-32", "format", "nf4"),
    ("int4-32", "format", None),
    ("int4-32", "codes", (64, U8)),
    ("int4-32", "codes", (1, 1, 8, 64, U8)),
    ("int4-32", "codes", (8, 64, torch.int8)),
    ("int4-32", "codes", (8, 16, I32)),
    ("int4-32", "scales", (4, 8, FP16)),
    ("int4-32", "scales", (8, FP16)),
    ("int4-32", "scales", (1, 8, 4, FP16)),
    ("int4-32", "scales", (8, 8, FP16)),
    ("int4-32", "scales", (8, 3, FP16)),
    ("int4-32", "scales", (8, 0, FP16)),
    ("int4-32", "scales", (8, 4, U8)),
    ("int4-32", "scales", zeros(8, 4, FP16, device="meta")),
    ("int4-32", "zeros", (8, 2, U8)),
    ("int4-32", "zeros", (8, 4, torch.int8)),
    ("int4-32", "global_scale", 2.0),
    ("int4-32", "g_idx", (128, I32)),
    ("int4-32", "g_idx", (128, FP32)),
    ("int4-32", "g_idx", (0, I32)),
    ("int4-32", "g_idx", torch.arange(128) // 32 + 1),
    ("int4-32", "g_idx", (torch.arange(128) // 32)[None]),
    ("int4-32", "g_idx", (torch.arange(128) // 31).clamp(max=3)),
    ("mxfp4", "scales", (8, 4, FP32)),
    ("mxfp4", "scales", (8, 8, U8)),
    ("mxfp4", "scales", (8, 1, U8)),
    ("mxfp4", "zeros", (8, 4, U8)),
    ("mxfp4", "global_scale", 1.0),
    ("nvfp4", "scales", (8, 8, U8)),
    ("nvfp4", "scales", (8, 4, E4M3)),
    ("nvfp4", "global_scale", (4, FP32)),
    ("nvfp4", "global_scale", (8, 1, FP32)),
    ("nvfp4", "global_scale", (8, I32)),
    ("nvfp4", "global_scale", math.nan),
    ("nvfp4", "global_scale", 1e39),
]


@pytest.mark.parametrize(("scheme", "name", "value"), BAD_VALUES, ids=lambda x: str(x)[:24])
def test_bad_values(scheme, name, value):
    value = zeros(*value) if isinstance(value, tuple) else value
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        tw.pack_weights(**vars(checkpoint((8, 128), scheme)) | {name: value})


@pytest.mark.parametrize("name", ["codes", "scales", "zeros", "global_scale", "g_idx"])
def test_wrong_kinds_of_object(name):
    stored = checkpoint((8, 128), "nvfp4" if name == "global_scale" else "int4-32")
    with pytest.raises(TypeError, match=rf"^{name}\b"):
        tw.pack_weights(**vars(stored) | {name: [1]})


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("qweight", lambda x: x.long()),
        ("qweight", lambda x: x[0]),
        ("scales", lambda x: x.T),
        ("scales", lambda x: x[:3]),
        ("scales", lambda x: x.int()),
        ("qzeros", lambda x: x[:, :1]),
        ("qzeros", lambda x: x[:2]),
        ("qzeros", lambda x: x.to(U8)),
    ],
)
@pytest.mark.parametrize("layout", ["gptq", "awq"])
def test_bad_gptq_and_awq_layers(layout, name, spoil):
    stored = checkpoint((16, 256), SCHEMES["int4-64-zeros"])
    tensors = as_gptq(stored) if layout == "gptq" else as_awq(stored)
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        getattr(tw.PackedWeights, f"from_{layout}")(**tensors | {name: spoil(tensors[name])})


def test_one_layout_does_not_pass_for_the_other():
    stored = checkpoint((128, 128), SCHEMES["int4-64-zeros"])
    with pytest.raises(ValueError, match=r"^scales"):
        tw.PackedWeights.from_gptq(**as_awq(stored))
    with pytest.raises(ValueError, match=r"^scales"):
        tw.PackedWeights.from_awq(**as_gptq(stored))
