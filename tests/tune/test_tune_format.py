"""Results files of format 1 are in users' hands, and must go on opening whole.

Never write data/tuning_format_1.yaml anew. It came from the writer of release 0.1.0: its CPU
entries from a run, and its H100 entries from that release's operators, with made-up times.
The same goes for data/tuned_0.1.0.yaml, whose entries all come from runs of that release.
"""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import needs_cuda_build
from tuning import entries_in

import tilewright as tw
from tilewright._discovery import Inquiry
from tilewright._native import install_tuning
from tilewright._tuning.entries import Remarks, Tiling, TypeFlags, Winner, line_of, read_entries
from tilewright.tune import measure, workloads
from tilewright.tune.outputs import ResultsFile

FILE = Path(__file__).parent / "data" / "tuning_format_1.yaml"
RELEASED = FILE.with_name("tuned_0.1.0.yaml")
H100, XEON = "NVIDIA H100 80GB HBM3", "CPU avx512"
CPU = torch.device("cpu")
CONTENTS = {
    H100: {
        "4864x4096x4160 TN fp16": "hopper.m256n128.pair",
        "16x4096x14336 TN bf16": "hopper.m64n64.split2",
        "512x1024x2048 NT bf16": "hopper.m128n64.split2",
        "128x7168x2048 TN e4m3->bf16 by block": "hopper.m64n128",
        "1024x1536x2048 TN bf16 in 16 groups": "hopper.m64n128",
        "256x256x512 TT int8->int32": "portable.mma_int8_16x128",
        "attention 1x2048x2048 h32/8 d128 bf16 causal": "hopper.d128.m192n64",
        "attention 8x1x4096 h32/8 d128 bf16 causal window 1023 page 16": (
            "hopper.rows.d128.m128n128"
        ),
    },
    XEON: {
        "48x40x72 TN fp16": "cpu.avx2.96x384x512",
        "64x96x128 NT fp32": "cpu.avx512.96x384x512",
        "96x128x256 TN e4m3->bf16 in 4 groups by block": "cpu.avx512.192x384x256",
        "16x32x64 TT int8->int32": "cpu.avx512.24x768x1024",
        "attention 1x64x64 h4/2 d32 fp16 causal window 15": "cpu.avx512",
        "attention 3x1x200 h4/1 d64/32 bf16 causal page 16": "cpu.avx512",
    },
}


def entries_for(name):
    return [entry for entry in entries_in(FILE) if entry.winner.device == name]


def test_every_key_of_every_entry_is_read():
    remarks = Remarks()
    entries = read_entries(FILE, TypeFlags(), remarks)
    assert remarks.notes() == []
    assert [(e.winner.device, str(e.size), e.winner.operator) for e in entries] == [
        (name, *pair) for name, winners in CONTENTS.items() for pair in winners.items()
    ]
    assert entries[9].name == "it's a layer"
    assert entries[9].winner == Winner(
        device=XEON,
        operator="cpu.avx512.96x384x512",
        tiling=Tiling(rows=96, columns=384, depth=512, band=1, splits=1, stages=1),
        flags="--iters 20 --final_ms 5",
        microseconds=20.204,
        default_microseconds=20.204,
        peer_microseconds=12.186,
    )


def test_a_run_resumes_from_it_and_keeps_every_byte(tmp_path):
    copy = tmp_path / "results.yaml"
    copy.write_bytes(FILE.read_bytes())
    results = ResultsFile(copy, [replace(entry, winner=None) for entry in entries_for(H100)])
    assert len(results.resume({H100})) == len(CONTENTS[H100])
    results.save()
    assert copy.read_bytes() == FILE.read_bytes()


def test_released_entries_are_read_whole():
    remarks = Remarks()
    entries = read_entries(RELEASED, TypeFlags(), remarks)
    assert remarks.notes() == []
    assert [entry.winner.device for entry in entries] == ["CPU avx2"] * 5 + [H100] * 3
    assert (entries[0].name, entries[0].winner.microseconds) == ("Größe 1", 19.502)
    assert "".join(map(line_of, entries)) == RELEASED.read_text(encoding="utf-8")


def test_released_cpu_winners_still_fit_their_operators():
    here = measure.tuning_name(CPU)
    if here not in ("CPU avx2", XEON):
        pytest.skip("needs AVX2")
    entries = [replace(e, winner=replace(e.winner, device=here)) for e in entries_in(RELEASED)[:5]]
    try:
        assert install_tuning(entries) == []
    finally:
        tw.load_tuning(None)


@needs_cuda_build
@pytest.mark.parametrize(
    "entry", [*entries_for(H100), *entries_in(RELEASED)[5:]], ids=lambda entry: str(entry.size)
)
def test_an_h100_still_has_each_winner_with_its_tiling(entry):
    call = workloads.make_call(entry.size, "zeros", False, CPU)
    tilings = {
        each.name: (each.tile_rows, each.tile_columns, each.tile_depth)
        + (each.band, each.splits, each.stages)
        for each in Inquiry(call.call, *call.arguments, **call.options).operators("90a")
    }
    assert tilings.get(entry.winner.operator) == entry.winner.tiling


def test_plain_calls_run_the_winners(device):
    device = torch.empty(0, device=device).device
    if (name := measure.tuning_name(device)) not in CONTENTS:
        pytest.skip(f"the file has no entries for {name}")
    entries = entries_for(name)
    try:
        assert install_tuning(entries) == []
        for entry in entries:
            call = workloads.make_call(entry.size, "zeros", False, device)
            assert call.operators()[0] == entry.winner.operator
    finally:
        tw.load_tuning(None)
