"""`tilewright tune` from its flags to its files, and what plain calls do with the results."""

import csv
import io
import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
from full_disk import full_disk
from tuning import QUICK, entries_in, size_line

import tilewright as tw
from tilewright import cli
from tilewright._tuning.entries import Entry, Tiling, Winner, line_of
from tilewright._tuning.sizes import Attention, Gemm
from tilewright.testing import Operands, Product, Scheme, expert_layer, gemm_problem
from tilewright.tune import command, measure, workloads

CPU = torch.device("cpu")
ONE = ["-m", 24, "-n", 40, "-k", 72]
RESULTS = Path("results.yaml")
FROM_FILE = ["--gemm_size_file", "sizes.yaml", "--o", RESULTS]
FP8 = {"a": "float8_e4m3fn", "b": "float8_e4m3fn", "out": "bfloat16"}
DENSE = Attention(heads=4, kv_heads=2, q_len=33, kv_len=70, dim=64, value_dim=64, causal=True)
LINEAR = Gemm(m=5, n=160, k=256, b_column_major=True, a="bfloat16", b="int4", out="bfloat16")
NARROW = [
    LINEAR,
    replace(LINEAR, k=72, group_size=-1),
    replace(LINEAR, b="mxfp4", groups=3),
    replace(LINEAR, b="nvfp4", k=48),
    replace(LINEAR, b="int8", block_scales=True, group_size=32),
    replace(LINEAR, block_scales=True, group_size=32, **FP8),
]
EVERY_KIND = [
    Gemm(m=24, n=40, k=72, b_column_major=True),
    Gemm(m=1, n=1, k=999, a_column_major=True, a="float32", b="float32", out="float32"),
    Gemm(m=48, n=144, k=272, b_column_major=True, block_scales=True, **FP8),
    Gemm(m=48, n=144, k=272, b_column_major=True, groups=5, block_scales=True, **FP8),
    Gemm(m=32, n=32, k=64, a="int8", b="int8", out="int32"),
    *NARROW,
    DENSE,
    replace(DENSE, batch=3, q_len=1, page_size=16, window=20),
]


class InProcess:
    """A worker that spares the start of a process, and that a test's patches reach."""

    def __init__(self, seat):
        self._device = torch.device("cpu" if seat.gpu is None else f"cuda:{seat.gpu}")
        self._stream = None if seat.gpu is None else torch.cuda.Stream()

    def device(self):
        return measure.tuning_name(self._device)

    def carry_out(self, task):
        if self._stream:
            torch.cuda.set_stream(self._stream)  # For the thread that feeds this worker alone.
        return measure.carry_out(task, self._device)

    def close(self):
        pass


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "Process", InProcess)

    def run(*words, device="cpu"):
        where = ["--cpu"] * (torch.device(device).type == "cpu")
        try:
            status = cli.main(["tune", *QUICK, *where, *map(str, words)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield run
    tw.load_tuning(None)


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def unlikely(size, device=CPU, **changes):
    """An entry for the operator that the cost model likes least."""
    call = workloads.make_call(size, "randn", False, device)
    last = tw.supported_operators(call.call, *call.arguments, **call.options)[-1]
    tiles = (last.tile_rows, last.tile_columns, last.tile_depth)
    tiling = Tiling(*tiles, last.band, last.splits, last.stages)
    winner = Winner(device=measure.tuning_name(device), operator=last.name, tiling=tiling)
    return Entry(size, winner=replace(winner, **changes))


def test_every_kind_of_size_is_tuned_and_then_used(tune, device):
    Path("sizes.yaml").write_text("".join(line_of(Entry(size)) for size in EVERY_KIND))
    flags = ["--compare", "--keep", "--bias_vector", "--time_breakdown", "--verbose"]
    status, out, _ = tune(*FROM_FILE, *flags, device=device)
    assert status == 0, out
    assert out.count("; Correct") == len(EVERY_KIND)
    assert all(words in out for words in ("Speed over the default", "searching", "estimate"))

    results = entries_in(RESULTS)
    assert [entry.size for entry in results] == EVERY_KIND
    assert all(0 < e.winner.microseconds <= e.winner.default_microseconds for e in results)
    kept = rows_of("results.candidates.csv")
    assert tw.load_tuning(RESULTS) == len(results)
    for entry in results:
        names = workloads.make_call(entry.size, "randn", True, device).operators()
        rows = {row["operator"]: row["status"] for row in kept if row["size"] == str(entry.size)}
        assert (names[0], rows[names[0]]) == (entry.winner.operator, "winner")
        assert rows.keys() == set(names)


@pytest.mark.parametrize(
    "flags",
    [
        ["--icache_flush"],
        ["--rotating_tensor", "1"],
        ["--init_type", "hpl"],
        ["--init_type", "trig_float"],
        ["--exhaustive"],
    ],
)
def test_a_way_of_timing_is_recorded(flags, tune, device):
    assert tune(*ONE, "-col_a", "--o", RESULTS, *flags, device=device)[0] == 0
    (entry,) = entries_in(RESULTS)
    assert entry.size == Gemm(m=24, n=40, k=72, a_column_major=True)
    assert " ".join(flags) in entry.winner.flags


def test_the_kinds_of_initial_values(monkeypatch):
    monkeypatch.setattr(workloads, "PIECE", 1000)
    size = Gemm(m=100, n=1, k=100, a="float32", b="float32", out="float32")
    a = {
        kind: workloads.make_call(size, kind, False, CPU).a
        for kind in ("randn", "hpl", "trig_float", "zeros")
    }
    assert 0.95 < a["randn"].std() < 1.05
    assert -0.5 <= a["hpl"].min() < -0.49 < 0.49 < a["hpl"].max() <= 0.5
    torch.testing.assert_close(a["trig_float"].flatten(), torch.arange(10_000.0).sin())
    assert not a["zeros"].any()


def test_the_mixes_of_types_are_the_librarys():
    names = ["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2", "int8", "int32"]

    def accepts(make, *arguments, **options):
        try:
            make(*arguments, **options)
        except ValueError:
            return False
        return True

    for a, b, out in product(names, repeat=3):
        x, y, z = (torch.zeros(2, 2, dtype=getattr(torch, name)) for name in (a, b, out))
        assert accepts(Gemm, m=2, n=2, k=2, a=a, b=b, out=out) == accepts(tw.gemm, x, y, out=z)


def test_8_bit_weights_under_16_bit_inputs(tune):
    status, _, err = tune(*ONE, "-dtype_a", "bf16", "-dtype_b", "int8", "--o", RESULTS)
    assert status == 0, err
    assert tw.load_tuning(RESULTS) == 1


def test_amds_types_are_mapped_with_one_note(tune):
    Path("sizes.yaml").write_text(size_line(1) + size_line(2))
    status, _, err = tune(*FROM_FILE, "-dtype_a", "float8e4b8", "-dtype_b", "bf8")
    assert (status, err.count("AMD's 8-bit formats")) == (0, 1)
    assert str(entries_in(RESULTS)[1].size) == "2x40x72 TN e4m3*e5m2->fp16"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no sizes are given"),
        (["-m", 8, "-k", 8], "lacks -n"),
        (["-m", -8, "-n", 8, "-k", 8], "argument -m: must be at least 0"),
        (["-m", 0, "-n", 8, "-k", 8], "lacks -m"),
        ([*ONE, "-dtype_a", "fp4"], "must be one of fp16"),
        ([*ONE, "-dtype_a", "int8"], "supported mixes are: a and b both fp16"),
        ([*ONE, "--block_scales"], "block_scales is for fp8"),
        ([*ONE, "--group_size", 32], "group_size is only for int4"),
        ([*ONE, "-dtype_b", "int4"], "give -col_b"),
        ([*ONE, "--iters", 0], "argument --iters"),
        ([*ONE, "--gpu_ids", "0,0"], "different numbers"),
        ([*ONE, "--gpu_ids", "0,1", "--ngpus", 3], "--gpu_ids names 2"),
        ([*ONE, "--tp", 2], "go with --model"),
        ([*ONE, "--o", "absent/results.yaml"], "a folder that exists"),
        ([*ONE, "--o", "."], "a plain file"),
        (["--gemm_size_file", "absent.yaml"], "absent.yaml"),
        (["--gemm_size_file", os.devnull], "has no entries"),
    ],
)
def test_a_mistake_is_refused_before_any_work(words, message, tune):
    status, out, err = tune(*words)
    assert (status, out, list(Path().iterdir())) == (2, "", [])
    assert message in err


@pytest.mark.parametrize("flags", [[], ["--benchmark"]])
@pytest.mark.parametrize("content", [size_line(1), "My notes.\n", "# A heading\n"])
def test_another_kind_of_file_is_never_overwritten(content, flags, tune):
    RESULTS.write_text(content)
    status, _, err = tune(*ONE, "--o", RESULTS, *flags)
    assert (status, RESULTS.read_text()) == (2, content)
    assert "would overwrite" in err


@pytest.mark.parametrize("branch", [None, "work/a"])
def test_the_default_name(branch, tune, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    if branch:
        subprocess.run(["git", "init", "-qb", branch], check=True)
        author = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        subprocess.run(["git", *author, "commit", "-qm", "a", "--allow-empty"], check=True)
    assert tune(*ONE)[0] == 0
    (path,) = Path().glob("*.yaml")
    origin = "work-a@[0-9a-f]{8}" if branch else f"tilewright@{tw.__version__}"
    assert re.fullmatch(rf"tuning_results_{origin}_[\d-]+\.yaml", path.name)


def test_a_size_too_big_is_reported_and_the_rest_go_on(tune, device):
    Path("sizes.yaml").write_text(size_line(10**7, 10**7) + size_line(10**17) + 2 * size_line(3))
    status, out, _ = tune(*FROM_FILE, device=device)
    assert (status, out.count("too big for the device")) == (0, 2)
    assert [bool(entry.winner) for entry in entries_in(RESULTS)] == [False, False, True, True]
    assert tune("-m", 10**7, "-n", 10**7, "-k", 8, device=device)[0] == 2


def test_the_same_output_resumes_and_loses_nothing(tune):
    elsewhere = line_of(unlikely(EVERY_KIND[0], device=CPU)).replace("'CPU ", "'Other ")
    RESULTS.write_text(elsewhere)
    Path("sizes.yaml").write_text(size_line(1) + size_line(2))
    tune(*FROM_FILE)
    first = RESULTS.read_text().splitlines(keepends=True)

    Path("sizes.yaml").write_text(size_line(2) + size_line(24))
    status, out, _ = tune(*FROM_FILE, "--compare")
    second = RESULTS.read_text().splitlines(keepends=True)
    assert (status, out.count(" us, "), out.count("Correct")) == (0, 1, 2)
    assert [second[0], *second[2:]] == [first[1], first[0], elsewhere]
    assert "0 sizes to do" in tune(*FROM_FILE)[1]
    assert "2 sizes to do" in tune(*FROM_FILE, "--bias_vector")[1]
    assert "1 size to do" in tune(*FROM_FILE[:1], RESULTS, "--o", RESULTS, "--bias_vector")[1]


def test_a_run_never_overwrites_what_another_has_saved_meanwhile(tune, monkeypatch):
    theirs, carry_out = line_of(unlikely(DENSE)), measure.carry_out

    def while_another_saves(task, device):
        RESULTS.write_text(theirs)
        return carry_out(task, device)

    monkeypatch.setattr(measure, "carry_out", while_another_saves)
    status, _, err = tune(*ONE, "--o", RESULTS)
    assert (status, RESULTS.read_text()) == (2, theirs)
    assert "changed by another program" in err


def test_tune_gemms_defaults_may_be_spelt_out(tune):
    usual = ["--o", "", "--ngpus", 0, "--gpu_ids", "", "--jobs", 1, "--rotating_tensor", 0]
    assert tune(*ONE, "--gemm_size_file", "", *usual)[0] == 0
    assert len(list(Path().glob("tuning_results_*.yaml"))) == 1
    Path("sizes.yaml").write_text(size_line(1))
    assert tune("-m", 0, "-n", 0, "-k", 0, *FROM_FILE[:2], "--benchmark", *usual)[0] == 0
    assert [row["M"] for row in rows_of("benchmarking_results.csv")] == ["1"]


def test_a_private_file_stays_private(tune):
    RESULTS.touch(0o600)
    assert tune(*ONE, "--o", RESULTS)[0] == 0
    assert (len(entries_in(RESULTS)), RESULTS.stat().st_mode & 0o777) == (1, 0o600)


def test_what_a_user_adds_to_the_results_stays(tune):
    first, second = (line_of(replace(unlikely(s), name="a # b")) for s in EVERY_KIND[:2])
    second = second.replace("}", ", owner: Zoe}")
    RESULTS.write_text(f"# Heading\n{first[:-1]} # it's slow\n  # Second\n{second}# The end")
    Path("sizes.yaml").write_text(size_line(1) + size_line(24))
    for flags in ([], ["--bias_vector"]):
        assert tune(*FROM_FILE, *flags)[0] == 0
        lines = [
            line[:9].rstrip(",") if line[0] == "-" else line
            for line in RESULTS.read_text().splitlines()
        ]
        assert lines == [
            *("- {'M': 1", "# Heading", "# it's slow", "- {'M': 2"),
            *("# Second", "# 'owner': 'Zoe'", "- {'M': 1", "# The end"),
        ]
        assert [entry.name for entry in entries_in(RESULTS)] == ["", "a # b", "a # b"]


@pytest.mark.parametrize("flags", [[], ["--benchmark"]])
def test_a_run_with_no_runnable_size_changes_nothing(tune, flags):
    tune(*ONE, "--o", RESULTS, *flags)
    before = RESULTS.read_text()
    assert tune("-m", 10**7, "-n", 10**7, "-k", 8, "--o", RESULTS, *flags)[0] == 2
    assert RESULTS.read_text() == before


@pytest.mark.parametrize("tail", ["", "3x40x72 TN fp16,TN,3,4"])
def test_kept_rows_are_whole_after_a_full_disk(tune, tail):
    kept = Path("results.candidates.csv")
    tune(*ONE, "--o", RESULTS, "--keep")
    before = RESULTS.read_text(), kept.read_text()
    Path("sizes.yaml").write_text(size_line(1))
    with full_disk(kept.stat().st_size + 30):
        status = tune(*FROM_FILE, "--keep")[0]
    assert (status, RESULTS.read_text(), kept.read_text()) == (2, *before)
    kept.write_text(before[1] + tail)
    assert tune(*FROM_FILE, "--keep")[0] == 0
    rows = rows_of(kept)
    assert [row["M"] for row in rows if row["status"] == "winner"] == ["24", "1"]
    assert all(None not in row and row["launches"].isdigit() for row in rows)


def test_keep_adds_to_no_other_kind_of_file(tune):
    Path("results.candidates.csv").write_text("name,votes\n")
    assert "would overwrite" in tune(*ONE, "--o", RESULTS, "--keep")[2]


def test_an_interrupted_benchmark_keeps_the_earlier_table(tune, monkeypatch):
    def stop_after_one(*arguments, deal=command.deal):
        yield next(deal(*arguments))
        raise KeyboardInterrupt

    tune(*ONE, "--benchmark", "--o", "times.csv")
    Path("sizes.yaml").write_text(size_line(1) + size_line(2))
    monkeypatch.setattr(command, "deal", lambda tasks, *rest: stop_after_one(tasks[:1], *rest))
    assert tune(*FROM_FILE[:2], "--benchmark", "--o", "times.csv")[0] == 130
    assert [row["M"] for row in rows_of("times.csv") + rows_of("times.partial.csv")] == ["24", "1"]


def test_a_winner_serves_a_checkpoints_weights_of_its_own_format_and_groups(tune):
    sizes = ["-m", 5, "-n", 160, "-k", 256, "-col_b", "--group_size", 64]
    assert tune(*sizes, "-dtype_b", "int4", "--o", RESULTS)[0] == 0
    entry = unlikely(entries_in(RESULTS)[0].size)
    RESULTS.write_text(line_of(entry))
    assert tw.load_tuning(RESULTS) == 1
    for scheme in (Scheme(group=64), Scheme(group=64, zeros=True), Scheme(), Scheme("mxfp4")):
        problem = gemm_problem(5, 160, 256, Operands(dtype=torch.float16, scheme=scheme))
        assert (problem.operators()[0] == entry.winner.operator) == (scheme.group == 64)


@pytest.mark.parametrize("size", NARROW, ids=str)
def test_the_check_of_narrow_weights_notices_a_lost_term(size, monkeypatch):
    monkeypatch.setattr(workloads, "PIECE", 1 << 10)  # So that the columns come in two pieces.
    call = workloads.make_call(size, "randn", False, CPU)
    check = workloads.make_check(call)
    assert check(call.run()) is None
    call.a.view(torch.uint8)[:, -2:] = 0
    assert check(call.run())


def test_block_scales_go_to_a_files_fp8_sizes(tune):
    others = size_line(3, dtype="e4m3", block_scales="false") + size_line(2)
    Path("sizes.yaml").write_text(others)
    assert "changes no size" in tune(*FROM_FILE, "--block_scales")[2]
    Path("sizes.yaml").write_text(others + size_line(1, dtype="e4m3"))
    assert tune(*FROM_FILE, "--block_scales")[::2] == (0, "")
    assert [entry.size.block_scales for entry in entries_in(RESULTS)] == [False, False, True]


def test_a_name_that_the_terminal_cannot_show(tune, monkeypatch):
    Path("sizes.yaml").write_text(size_line(1, name="Zo\u00eb"), encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    assert tune(*FROM_FILE)[0] == 0
    assert rb"Zo\xeb" in shown.getvalue()
    assert entries_in(RESULTS)[0].name == "Zo\u00eb"


def test_benchmark_times_the_stored_winner_or_the_default(tune, device):
    here = torch.empty(0, device=device).device
    stored = unlikely(EVERY_KIND[0], here)
    foreign = unlikely(replace(stored.size, m=7), here, operator="hopper.retired")
    amds = size_line(5, BLOCK_SIZE_M=256, num_warps=8)
    Path("sizes.yaml").write_text(line_of(stored) + line_of(foreign) + amds)
    status, out, err = tune("--gemm_size_file", "sizes.yaml", "--benchmark", device=device)
    assert (status, err.count("AMD's"), err.count("the default stands in")) == (0, 1, 1)
    assert out.count(stored.winner.operator + ",") == 1
    rows = rows_of("benchmarking_results.csv")
    assert list(rows[0]) == ["trans", "M", "N", "K", "TFLOPS", "us"]
    assert [(row["trans"], row["M"]) for row in rows] == [("TN", "24"), ("TN", "7"), ("TN", "5")]
    rate = 2 * 24 * 40 * 72 / float(rows[0]["us"]) / 1e6
    assert float(rows[0]["TFLOPS"]) == pytest.approx(rate, rel=0.02)


def test_compare_without_tuning_writes_nothing(tune):
    status, out, _ = tune(*ONE, "--compare_wo_tuning")
    assert (status, "Correct" in out, list(Path().iterdir())) == (0, True, [])


@pytest.fixture
def spoil(monkeypatch):
    """Makes operators lose one term of their last sum, which is no fault on zeros."""

    def install(is_spoiled):
        run = Product.run

        def lose_a_term(self, **options):
            out = run(self, **options)
            if is_spoiled(options["backend"] or self.operators()[0]):
                terms = self.a[-1] * self.b[:, -1]
                out[-1, -1] -= terms[terms.abs().argmax()]
            return out

        monkeypatch.setattr(Product, "run", lose_a_term)

    return install


@pytest.mark.parametrize("flags", [[], ["--init_type", "zeros"], ["--exhaustive"], ["--compare"]])
def test_a_wrong_candidate_never_wins(flags, tune, spoil):
    size = Gemm(m=24, n=40, k=72)
    right = unlikely(size).winner.operator
    spoil(lambda operator: operator != right)
    status, out, _ = tune(*ONE, "--o", RESULTS, *flags)
    assert (status, entries_in(RESULTS)[0].winner.operator) == (1, right)
    assert "1 of 960 values are wrong, in rows 23 and columns 39" in out


@pytest.mark.parametrize("flags", [["--compare"], ["--compare_wo_tuning"], ["--benchmark"]])
def test_a_wrong_result_is_a_failure_and_is_not_saved(flags, tune, spoil):
    spoil(lambda operator: True)
    status, out, _ = tune(*ONE, *flags)
    assert (status, "WRONG" in out, "Correct" in out) == (1, True, False)
    assert not any("TFLOPS" in path.read_text() for path in Path().iterdir())


@pytest.mark.parametrize("size", EVERY_KIND, ids=str)
def test_the_check_sees_one_unwritten_value(size, device, monkeypatch):
    monkeypatch.setattr(workloads, "PIECE", 1000)
    call = workloads.make_call(size, "randn", True, device)
    check, out = workloads.make_check(call), call.run()
    assert check(out) is None
    out.view(-1)[-1:].copy_(workloads.new_output(call).view(-1)[-1:])
    assert check(out)


def test_a_model_is_tuned(tune):
    Path("config.json").write_text('{"hidden_size": 32, "num_attention_heads": 2}')
    assert tune("--model", "config.json", "--tokens", 3, "--o", RESULTS)[0] == 0
    names = {entry.name for entry in entries_in(RESULTS) if entry.winner}
    assert names >= {"qkv_proj", "down_proj", "prefill", "decode"}


@pytest.mark.parametrize("size", EVERY_KIND, ids=str)
def test_a_plain_call_runs_what_is_loaded(size, tune, device):
    call = workloads.make_call(size, "randn", False, device)
    default, entry = call.operators()[0], unlikely(size, call.arguments[0].device)
    RESULTS.write_text(line_of(entry))
    assert tw.load_tuning(RESULTS) == 1
    assert call.operators()[0] == entry.winner.operator
    assert torch.equal(call.run(), call.run(backend=entry.winner.operator))
    tw.load_tuning(None)
    assert call.operators()[0] == default


def test_an_expert_layer_uses_its_grouped_products_entries(tune):
    layer = expert_layer(6, 4, 2, 1100, 600, Operands(dtype=torch.float32))
    types = dict.fromkeys(("a", "b", "out"), "float32")
    up = Gemm(m=12, n=1200, k=1100, groups=4, b_column_major=True, **types)
    entries = [unlikely(up), unlikely(replace(up, n=1100, k=600))]
    (operator,) = {entry.winner.operator for entry in entries}
    assert not torch.equal(layer.run(), layer.run(backend=operator))
    RESULTS.write_text("".join(map(line_of, entries)))
    tw.load_tuning(RESULTS)
    assert torch.equal(layer.run(), layer.run(backend=operator))


def test_tuning_leaves_batch_invariance_and_accumulation_alone(tune):
    size = replace(DENSE, batch=2, dtype="float32")
    RESULTS.write_text(line_of(unlikely(size)) + line_of(unlikely(EVERY_KIND[0])))
    call = workloads.make_call(size, "randn", False, CPU)
    dense = workloads.make_call(EVERY_KIND[0], "randn", False, CPU)
    c = torch.randn(24, 40).half()
    untuned = dense.run(c=c, beta=1.0)
    tw.load_tuning(RESULTS)
    alone = replace(call, q=call.q[:1], k=call.k[:1], v=call.v[:1])
    assert torch.equal(call.run(batch_invariant=True)[:1], alone.run(batch_invariant=True))
    torch.testing.assert_close(dense.run(c=c, beta=1.0, out=c), untuned)


def test_entries_that_do_not_fit_get_one_warning(tune):
    size = EVERY_KIND[0]
    good = unlikely(size)
    changes = [{"device": "AMD MI300X"}, {"operator": "x"}, {"tiling": Tiling(1, 1, 1, 1, 1, 1)}]
    bad = [Entry(size, winner=replace(good.winner, **change)) for change in changes]
    RESULTS.write_text("".join(map(line_of, [good, *bad, Entry(size)])))
    with pytest.warns(UserWarning, match="4 of 5 entries.*another device, AMD MI300X") as caught:
        assert tw.load_tuning(RESULTS) == 1
    assert len(caught) == 1

    RESULTS.write_text("- {M: 1}")
    with pytest.raises(ValueError, match="entry 1"):
        tw.load_tuning(RESULTS)
    assert workloads.make_call(size, "randn", False, CPU).operators()[0] == good.winner.operator


@pytest.mark.slow
@pytest.mark.parametrize("exists", [True, False])
def test_the_environment_names_a_file(exists, tmp_path):
    entry, path = unlikely(EVERY_KIND[0]), tmp_path / "results.yaml"
    if exists:
        path.write_text(line_of(entry))
    program = """
import torch, tilewright as tw
a, b = torch.ones(24, 72).half(), torch.ones(40, 72).half()
print(tw.supported_operators(tw.gemm, a, b.T)[0].name)
"""
    environment = os.environ | {"TILEWRIGHT_TUNING": str(path)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert (done.stdout.strip() == entry.winner.operator) == exists
    assert ("TILEWRIGHT_TUNING is not used" in done.stderr) != exists
