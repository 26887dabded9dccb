"""Size files as people write them, the results format, and sizes from a model's config."""

import json
from dataclasses import replace

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from tuning import entries_in, size_line

from tilewright._files import MOST_BYTES
from tilewright._tuning.entries import (
    Entry,
    Remarks,
    Tiling,
    TypeFlags,
    Winner,
    line_of,
    read_entries,
)
from tilewright._tuning.sizes import Attention, Gemm
from tilewright.tune.model import model_entries

CLEAN = "- {'M': 10, 'N': 20, 'K': 30, 'rowMajorA': 'T', 'rowMajorB': 'N'}\n"
SIZE = Gemm(m=10, n=20, k=30, b_column_major=True)
WINNER = Winner(
    device="GPU", operator="hopper.x", tiling=Tiling(1, 2, 3, 4, 5, 6), microseconds=2.5
)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="sizes.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        f"\ufeff# Sizes\n\n{CLEAN}\n## More\n".replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        "---\n- M: 10\n  N: 20\n  K: 30\n  rowMajorA: T\n  rowMajorB: N",
        "- {M: '10', N: \"20\", K: ' 30 ', rowMajorA: t, rowMajorB: n} # TFLOPS: 1 time(us): 2",
        "- {m: 010, n: 20.0, k: 3_0, rowmajora: True, ROWMAJORB: false, name: }",
        '[{"M": 10, "N": 20, "K": 30, "rowMajorA": true, "rowMajorB": "N"}]',
        "- {<<: [{M: 10, K: 1}, {M: 2, N: 20}], K: 30, rowMajorA: T, rowMajorB: N}",
    ],
)
def test_a_file_as_people_save_it(content, saved):
    assert entries_in(saved(content)) == [Entry(SIZE)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CLEAN.replace("'K': 30, ", ""), "the key K is missing"),
        (CLEAN.replace(", 'rowMajorB': 'N'", ""), "the key rowMajorB is missing"),
        (CLEAN.replace("20", "-20"), "N is '-20', but must be at least 1"),
        (CLEAN.replace("20", "0"), "N is '0'"),
        (CLEAN.replace("20", "1.000"), "N is '1.000', but must be a whole number"),
        (CLEAN.replace("20", "9" * 5000), "at most 18 digits"),
        (CLEAN.replace("20", "4,096"), "'096' is not a key"),
        (CLEAN.replace("20", "[20]"), "N is a list"),
        (CLEAN.replace("'T'", "'R'"), "rowMajorA is 'R', but must be T"),
        (CLEAN.replace("'K'", "m"), "the key 'm' is given twice"),
        ("- {M:1, N:2, K:3}", "a colon needs a space"),
        ("- 4096", "where keys and values are needed"),
        ("- &a {<<: *a}", "merges may nest"),
        (size_line(1, dtype_a="fp4"), "dtype_a is 'fp4', but must be one of"),
        (size_line(1, dtype_a="int8"), "supported mixes"),
        (size_line(1, block_scales="true"), "block_scales is for fp8"),
        (size_line(1, dtype_a="int4"), "dtype_a is 'int4', but must be one of"),
        (size_line(1, dtype_b="int4", group_size=16), "group_size is 16, but must be one of 128"),
        (size_line(1, name='"a\\e[31m"'), "name is .* but must be one line"),
        (size_line(1, format_version=1, operator="x", device="y"), "BLOCK_SIZE_M is missing"),
        ("- {heads: 6, kv_heads: 4, q_len: 1, dim: 8}", "multiple of kv_heads"),
        (size_line(1, dtpye="bf16"), "unknown key 'dtpye': is dtype meant"),
        (size_line(1, group=8), "is groups meant"),
        ("- {heads: 6, kv_head: 2, q_len: 1, dim: 8}", "is kv_heads meant"),
        ("- {heads: 6, dim: 8}", "the key q_len is missing"),
    ],
)
def test_a_fault_names_the_file_the_entry_and_the_key(line, message, saved):
    with pytest.raises(ValueError, match=rf"sizes.yaml, entry 2 \(line 3\): .*{message}"):
        entries_in(saved(f"{CLEAN}# A comment\n{line}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(CLEAN + CLEAN[:-2], "line 2.*not valid YAML", id="cut short"),
        pytest.param("M: 1\nN: 2\n", "must be a list", id="mapping"),
        pytest.param(b"\x89PNG\x00\xff", "not UTF-8", id="binary"),
        pytest.param("#" * (MOST_BYTES + 1), "at most 8 MiB", id="large"),
        pytest.param("[" * 1_000_000, "nest", id="deep flow"),
        pytest.param("- " * 1_000_000, "nest at most 8 deep", id="deep block"),
        pytest.param("- 1\n" * 1_000_000, "at most 10000 entries", id="long"),
        pytest.param(size_line(1, **{f"k{i}": 0 for i in range(50)}), "40 keys", id="wide"),
        pytest.param(
            "- &a0 {x: 1}\n"
            + "".join(f"- &a{i + 1} {{<<: [{f'*a{i},' * 50}]}}\n" for i in range(50)),
            "the key M is missing",
            id="aliases",
        ),
    ],
)
def test_a_file_past_the_limits_is_refused(content, message, saved):
    with pytest.raises(ValueError, match=f"sizes.yaml.*{message}"):
        entries_in(saved(content))


def test_only_our_version_of_a_stored_configuration_counts(saved):
    ours = line_of(Entry(SIZE, winner=WINNER))
    amd = CLEAN.replace("}", ", 'BLOCK_SIZE_M': 256, 'SPLIT_K': 1, 'num_stages': 0, 'kpack': 2}")
    later = ours.replace("'format_version': 1", "'format_version': 2")
    remarks = Remarks()
    entries = read_entries(saved(amd + later + amd + ours), TypeFlags(), remarks)
    assert [entry.winner for entry in entries] == [None, None, None, WINNER]
    (note,) = remarks.notes()
    assert "AMD's" in note


def test_entries_keep_their_own_types_and_unknown_keys_are_noted(saved):
    remarks, flags = Remarks(), TypeFlags("bfloat16", "bfloat16", "float32")
    path = saved(size_line(1) + size_line(1, dtype="int8", colour="red"))
    types = [(e.size.a, e.size.out) for e in read_entries(path, flags, remarks)]
    assert types == [("bfloat16", "float32"), ("int8", "int32")]
    assert ["-dtype flags" in remarks.notes()[0], "'colour'" in remarks.notes()[1]] == [True, True]


def test_a_result_looks_like_tune_gemms():
    line = line_of(Entry(replace(SIZE, k=3_000_000), winner=WINNER))
    assert line.endswith("} # TFLOPS: 480.00 time(us): 2.50\n")
    (keys,) = yaml.safe_load(line)
    wanted = {"M": 10, "rowMajorB": "N", "dtype_c": "fp16", "GROUP_SIZE_M": 4, "SPLIT_K": 5}
    assert keys.items() >= (wanted | {"device": "GPU", "format_version": 1}).items()


LENGTHS = st.integers(1, 10**12)
TEXT = st.text(max_size=30).filter(
    lambda s: s.isprintable() and s == s.strip() not in ("~", "null")
)
SIZES = st.builds(
    Gemm, m=LENGTHS, n=LENGTHS, k=LENGTHS, groups=st.integers(0, 9), a_column_major=st.booleans()
) | st.builds(
    Attention,
    **dict.fromkeys(("batch", "heads", "q_len", "kv_len", "dim", "value_dim"), LENGTHS),
    kv_heads=st.just(1),
    page_size=st.integers(0, 9),
    window=st.integers(-1, 9),
    causal=st.booleans(),
)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(size=SIZES, name=TEXT, flags=TEXT, us=st.floats(0, 1e9))
@example(size=SIZE, name="it's \U0001f468\u200d\U0001f52c # {a: b}", flags="", us=1.2349)
def test_a_written_entry_reads_back(tmp_path_factory, size, name, flags, us):
    entry = Entry(size, name, replace(WINNER, flags=flags, microseconds=us), is_ours=True)
    path = tmp_path_factory.getbasetemp() / "round_trip.yaml"
    path.write_text(line_of(entry), encoding="utf-8")
    assert entries_in(path) == [entry]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [-1, 0, 3, 50])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 9), (7, 7), (5, 12), (12, 5)])
def test_attentions_work_is_that_of_the_keys_in_sight(causal, window, q_len, kv_len):
    pairs = sum(
        (j <= p or not causal) and (j >= p - window or window < 0)
        for p in range(kv_len - q_len, kv_len)
        for j in range(kv_len)
    )
    lengths = {"q_len": q_len, "kv_len": kv_len, "causal": causal, "window": window}
    assert Attention(heads=3, kv_heads=1, dim=8, value_dim=2, **lengths).flops == 60 * pairs


LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}


def sizes_of(saved, config, tp=1):
    path = saved(json.dumps(config), "config.json")
    return {e.name: e.size for e in model_entries(path.parent, TypeFlags(), [16], tp)}


def test_a_models_sizes_under_tensor_parallelism(saved):
    sizes = sizes_of(saved, {"text_config": LLAMA}, tp=16)
    assert str(sizes["qkv_proj"]) == "16x512x4096 TN bf16"
    assert str(sizes["gate_up_proj"]) == "16x1792x4096 TN bf16"
    assert str(sizes["down_proj"]) == "16x4096x896 TN bf16"
    assert str(sizes["lm_head"]) == "16x8016x4096 TN bf16"
    assert str(sizes["decode"]) == "attention 16x1x4096 h2/1 d128 bf16 causal page 16"


def test_a_quantised_model_with_experts(saved):
    quantisation = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2}
    sizes = sizes_of(saved, LLAMA | experts | {"quantization_config": quantisation})
    assert str(sizes["experts.gate_up_proj"]) == "32x28672x4096 TN e4m3->bf16 in 8 groups by block"
    assert str(sizes["router"]) == "16x8x4096 TN bf16"
    assert "down_proj" not in sizes


def compressed(num_bits, kind, strategy, **more):
    weights = {"num_bits": num_bits, "type": kind, "strategy": strategy, **more}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("quantisation", "types"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, "bf16*int4->bf16 g-1"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "bf16"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "bf16*int4->bf16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "bf16*nvfp4->bf16"),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "e4m3->bf16 by block g32"),
        (compressed(4, "int", "group", group_size=32), "bf16*int4->bf16 g32"),
        (compressed(4, "float", "group", group_size=32), "bf16*mxfp4->bf16"),
        (compressed(8, "int", "channel"), "bf16*int8->bf16"),
        (compressed(8, "int", "group", group_size=128), "bf16"),
        (compressed(8, "float", "block", block_structure=[128, 128]), "bf16*e4m3->bf16 by block"),
    ],
)
def test_a_model_with_narrow_weights(quantisation, types, saved):
    sizes = sizes_of(saved, LLAMA | {"quantization_config": quantisation})
    assert str(sizes["qkv_proj"]) == f"16x6144x4096 TN {types}"
    assert sizes["lm_head"].b == "bfloat16"


def test_gpt_oss_has_only_its_experts_in_mxfp4(saved):
    experts = {"num_local_experts": 8, "experts_per_token": 2}
    sizes = sizes_of(saved, LLAMA | experts | {"quantization_config": {"quant_method": "mxfp4"}})
    assert (sizes["experts.down_proj"].b, sizes["qkv_proj"].b) == ("mxfp4", "bfloat16")


@pytest.mark.parametrize(("is_new", "kv_heads"), [(False, 1), (True, 8)])
def test_falcons_kv_heads(is_new, kv_heads, saved):
    config = {"hidden_size": 8192, "num_attention_heads": 128, "num_kv_heads": 8}
    sizes = sizes_of(saved, config | {"multi_query": True, "new_decoder_architecture": is_new})
    assert sizes["prefill"].kv_heads == kv_heads


@pytest.mark.parametrize("step", [1, 2])
def test_llama_4_has_a_shared_expert_and_may_have_dense_layers(step, saved):
    experts = {"num_local_experts": 16, "num_experts_per_tok": 1, "intermediate_size": 8192}
    dense = {"intermediate_size_mlp": 20480, "interleave_moe_layer_step": step}
    sizes = sizes_of(saved, LLAMA | experts | dense)
    widths = {name: size.k for name, size in sizes.items() if name.endswith("down_proj")}
    wanted = {"shared_down_proj": 8192, "experts.down_proj": 8192}
    assert widths == wanted | ({"down_proj": 20480} if step > 1 else {})


@pytest.mark.parametrize(
    ("config", "caveat"),
    [
        (LLAMA | {"layer_types": ["full_attention"]}, ""),
        (LLAMA | {"quantization_config": {"quant_method": "fp8"}}, ""),
        ({"text_config": LLAMA}, "no head_dim, so it is taken to be 128"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "the sizes are in bf16"),
        (LLAMA | {"layer_types": ["linear_attention"]}, "'linear_attention' get no sizes"),
    ],
)
def test_a_guess_about_a_model_is_noted(config, caveat, saved, capsys):
    sizes_of(saved, config)
    assert [caveat in line for line in capsys.readouterr().err.splitlines()] == [True] * bool(
        caveat
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "JSON object"),
        (LLAMA | {"hidden_size": 1.5}, "hidden_size is 1.5"),
        ({}, "the key hidden_size is missing"),
        (LLAMA | {"vocab_size": "many"}, "vocab_size is 'many'"),
        (LLAMA | {"num_attention_heads": 7}, "7, which --tp 2 does not divide"),
    ],
)
def test_a_config_that_cannot_be_used(config, message, saved):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        sizes_of(saved, config, tp=2)
