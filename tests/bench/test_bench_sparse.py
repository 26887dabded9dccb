"""The rows of `tilewright bench sparse` count their work, and their results pass its check."""

import sys

import pytest
import torch

from tilewright.bench import shapes
from tilewright.bench.sparse import SUITE, SparseShape
from tilewright.bench.suite import Lineup
from tilewright.integrations import flash_mla

SMALL = {"name": "small", "requests": 2, "queries": 3, "keys": 100, "heads": 4, "top_k": 20}


def test_the_work_of_the_built_in_rows():
    rows = {shape.name: shape for shape in shapes.built_in(SUITE, torch.device("cuda"))}
    assert rows.keys() >= SUITE.recorded["flashmla"].keys()
    assert rows["prefill-8k"].flops() == 2 * 4096 * 128 * 2048 * (576 + 512)
    assert rows["decode-tp8"].traffic() == 64 * (2048 * (656 + 4) + 16 * (576 + 512) * 2)
    assert rows["index-decode"].flops() == rows["index-1m"].flops() == 2 * 64 * 32768 * 64 * 128


@pytest.mark.parametrize(
    ("fields", "contenders"),
    [
        ({}, 2),
        ({"layout": "v3.2"}, 2),
        ({"layout": "v4", "window": 8}, 2),
        ({"indexer": True}, 1),
        ({"indexer": True, "layout": "indexer", "dtype": torch.float8_e4m3fn}, 1),
    ],
)
def test_each_contender_is_checked(device, monkeypatch, fields, contenders):
    """Our adapter stands in for FlashMLA."""
    monkeypatch.setitem(sys.modules, "flash_mla", flash_mla)
    case = SUITE.prepare(SparseShape(**SMALL, **fields), Lineup(device, [None], ["flashmla"]), 2)
    assert len(case.contenders) == contenders
    for contender in case.contenders:
        assert case.fault(contender, contender.calls[0]()) is None
        assert case.fault(contender, contender.calls[1]())


@pytest.mark.parametrize("text", ["layout=indexer", "top_k=101", "indexer=true,window=4,top_k=4"])
def test_a_shape_that_makes_no_sense_is_refused(text):
    with pytest.raises(ValueError, match=r"layout|top_k|window"):
        shapes.from_flag(SUITE, f"keys=100,heads=4,{text}", 1)
