"""Files of shapes read the same however they were saved, and a bad one gets its cause named."""

import json

import pytest
import torch

from tilewright.bench import attention, gemm, paged, shapes

WANTED = attention.DenseShape(
    name="no", heads=10, seq=1000, dim=64, causal=True, scale=0.01, dtype=torch.float16
)
BLOCK = """\
- name: no
  heads: 10
  seq: 1000
  dim: 64
  causal: true
  scale: 0.01
  dtype: fp16
"""
TYPED = (
    "Name: no\nHeads: 010\nseq: 1_000\ndim: '64'\ncausal: Yes\nscale: 1e-2\ndtype: FLOAT16\nwindow:"
)
ENTRY = shapes.as_entry(WANTED)


def read(tmp_path, name, data, suite=attention.SUITE):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return shapes.from_file(suite, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.yaml", BLOCK),
        ("windows.yaml", BLOCK.replace("\n", "\r\n").encode("utf-8-sig")),
        ("powershell.yaml", BLOCK.encode("utf-16")),
        ("by_suite.yaml", f"paged: []\nattention:\n{BLOCK}"),
        ("typed.yml", TYPED),
        (
            "merged.yaml",
            f"base: &b {{heads: 10, dim: 8}}\nattention:\n{BLOCK}".replace(
                "heads: 10\n", "<<: *b\n"
            ),
        ),
        ("tabs.json", json.dumps([ENTRY | {"seq": 1000.0, "window": None}], indent="\t")),
        ("powershell.JSON", json.dumps({"attention": [ENTRY]}).encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_ways_to_save_one_shape(tmp_path, name, data):
    assert read(tmp_path, name, data) == [WANTED]


def test_names_are_any_one_line_of_text(tmp_path):
    name = "\N{WOMAN}\N{ZERO WIDTH JOINER}\N{ROCKET} caf\N{LATIN SMALL LETTER E WITH ACUTE}"
    assert read(tmp_path, "a.json", json.dumps(ENTRY | {"name": name}))[0].name == name
    with pytest.raises(ValueError, match="one line of text"):
        read(tmp_path, "a.json", json.dumps(ENTRY | {"name": "\x1b[2J"}))


def test_an_accent_is_the_same_however_it_is_encoded():
    assert shapes.from_flag(gemm.SUITE, "name=e\u0301,m=2,n=2,k=2", 1).name == "\xe9"


def test_a_json_file_with_a_stray_key(tmp_path):
    with pytest.raises(ValueError, match="unknown key 'gemms'"):
        read(tmp_path, "a.json", json.dumps({"attention": [ENTRY], "gemms": []}))


def test_a_quoted_name_in_a_flag_stays_as_typed():
    assert shapes.from_flag(gemm.SUITE, "name='tp=8,m=1',m=2,n=2,k=2", 1).name == "tp=8,m=1"


def test_a_flag_gives_the_same_shape():
    text = "name=no, heads=10,seq=1000,dim=64,causal=1,scale=.01,dtype=fp16"
    assert shapes.from_flag(attention.SUITE, text, 1) == WANTED


def test_choices_may_be_in_capitals_and_names_keep_theirs():
    shape = shapes.from_flag(
        gemm.SUITE, "name=Up,M=1,N=2,K=3,dtype=E4M3,scales=LINE,b_order=Row", 1
    )
    assert (shape.name, shape.scales, shape.b_order) == ("Up", "line", "row")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "no list of attention shapes"),
        ("paged: [{heads: 1}]", "no list of attention shapes"),
        (f"attention:\n{BLOCK}gemms: [{{m: 1}}]", "unknown key 'gemms'"),
        (f"attention:\n{BLOCK}dtype: bf16", "unknown key 'dtype'"),
        (f"attention:\n{BLOCK}more: [&a {{m: 1}}, *a]", "unknown key 'more'"),
        (f"gemms: &a [{{m: 1}}]\ngemm: *a\nattention:\n{BLOCK}", "unknown key 'gemms'"),
        ("- 7", "must have keys and values"),
        ("- {heads: 2", "line 1"),
        ("- " * 5000, "nest at most"),
        ("#" * 300_000, "at most 256 KiB"),
        (BLOCK + "  head: 3", "unknown key 'head'"),
        (BLOCK + "  seq: 3", "'seq' is given twice"),
        (BLOCK + "  kv_heads: 3", "multiple of kv_heads"),
        (BLOCK + "  std: nan", "std is 'nan'"),
        (BLOCK.replace("  dim: 64\n", ""), "needs dim"),
        *(
            (BLOCK.replace("1000", bad), "seq is")
            for bad in ("0", "1,000", "1.000", "4k", "1e99", "[1]")
        ),
        (BLOCK.replace("true", "maybe"), "true or false"),
        (BLOCK.replace("fp16", "int4"), "one of fp16"),
    ],
    ids=lambda value: value[-16:],
)
def test_bad_files(tmp_path, data, cause):
    with pytest.raises(ValueError, match=f"bad.yaml[:,] .*{cause}"):
        read(tmp_path, "bad.yaml", data)


@pytest.mark.parametrize("requests", ["7", "[]", "[1, 1, 9]", "[[1, 9]]", "[[70000, 1, 9]]"])
def test_bad_requests(requests):
    with pytest.raises(ValueError, match="requests"):
        shapes.from_flag(paged.SUITE, f"heads=1,dim=8,requests={requests}", 1)
