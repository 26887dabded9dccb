"""Our scaled_dot_product_attention against torch's, in fp64."""

import pytest
import torch
from plain_attention import assert_near, normal
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as original

from tilewright.integrations.sdpa import scaled_dot_product_attention


def compare(q, k, v, mask=None, **options):
    wide = None if mask is None else mask.cpu() if mask.dtype == torch.bool else mask.cpu().double()
    wanted = original(*(x.cpu().double() for x in (q, k, v)), wide, **options)
    assert_near(scaled_dot_product_attention(q, k, v, mask, **options), wanted)


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (1, 7), (5, 70), (70, 5)])
def test_causal_lines_up_the_first_query_and_key(device, calls, queries, keys):
    q, (k, v) = normal(device, 2, 4, queries, 64), normal(device, 2, 2, 2, keys, 64)
    compare(q, k, v, is_causal=True, enable_gqa=True, scale=0.2)
    assert calls[0][2]["mask"] is None


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((2, 3), (1, 3), (2, 1), (2, 1)),
        ((2, 1), (2, 3), (3,), ()),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), (3, 1)),
        ((2, 3, 4), (3, 1), (2, 1, 1), (2, 1, 4)),
    ],
)
@pytest.mark.parametrize("boolean", [False, True])
def test_leading_dimensions_broadcast(device, q, k, v, mask, boolean):
    mask = normal(device, *mask, 5, 7)
    operands = normal(device, *q, 5, 16), normal(device, *k, 7, 16), normal(device, *v, 7, 8)
    compare(*operands, mask > -1 if boolean else mask)


def test_keys_and_values_may_have_different_head_counts(device):
    compare(*(normal(device, 2, heads, 5, 16) for heads in (6, 2, 3)), enable_gqa=True)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_causal_bias_objects(device, bias, diagonal):
    q, (k, v) = normal(device, 1, 2, 3, 16), normal(device, 2, 1, 2, 7, 16)
    mask = torch.ones(3, 7, dtype=torch.bool).tril(diagonal)
    wanted = original(*(x.cpu().double() for x in (q, k, v)), mask)
    assert_near(scaled_dot_product_attention(q, k, v, bias(3, 7)), wanted)


def test_autocast_applies(device):
    q = normal(device, 1, 2, 3, 16, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        assert scaled_dot_product_attention(q, q, q.bfloat16()).dtype == torch.bfloat16
        with pytest.raises(ValueError, match="float64"):
            scaled_dot_product_attention(*[q.double()] * 3)


def test_it_compiles_whole():
    q, k = torch.randn(2, 3, 16), torch.randn(2, 7, 16)
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(q, k, k, is_causal=True), original(q, k, k, is_causal=True))


def test_mistakes_are_named():
    q, k = torch.randn(1, 4, 3, 8), torch.randn(1, 2, 5, 8)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(q, k, k)
    with pytest.raises(ValueError, match="value has 4 rows"):
        scaled_dot_product_attention(q, k, k[:, :, :4], is_causal=True, enable_gqa=True)
    with pytest.raises(ValueError, match="bias for 3 queries and 3 keys, but there are 3 and 5"):
        scaled_dot_product_attention(q, k, k, causal_lower_right(3, 3), enable_gqa=True)
    with pytest.raises(ValueError, match="is_causal is True"):
        scaled_dot_product_attention(q, q, q, causal_upper_left(3, 3), is_causal=True)
