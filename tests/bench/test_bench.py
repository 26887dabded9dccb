"""`tilewright bench`: its arithmetic, its output, and what it does with wrong or refused work."""

import json
import re
from dataclasses import replace

import pytest
import torch

import tilewright
from tilewright._measuring import timing
from tilewright.bench import (
    attention,
    combinations,
    command,
    gemm,
    grouped,
    int4_peers,
    moe,
    paged,
    shapes,
    sweep,
)
from tilewright.bench.ceilings import Ceilings
from tilewright.bench.suite import Lineup
from tilewright.cli import main
from tilewright.testing import Operands, Scheme, gemm_problem

SMALL = "heads=2,seq=40,dim=16"
SMALL_PAGED = "heads=2,dim=16,requests=[[2,1,70],[1,9,20]]"


@pytest.fixture
def bench(device, tmp_path, capsys, monkeypatch):
    """Runs the command briefly, under fixed ceilings. Gives its status, its text and its JSON."""
    # Patches would miss a worker.
    monkeypatch.setattr("tilewright.bench.plan.never_run_on", lambda _: ())
    monkeypatch.setattr(command, "measure_ceilings", lambda *_: Ceilings(1.0, "fp32", 100.0))

    def run(*words):
        path = tmp_path / "results.json"
        path.unlink(missing_ok=True)
        flags = ["--window", "1", "--rounds", "2", "--json", str(path)]
        status = main(["bench", *flags, *words, *["--cpu"] * (device.type == "cpu")])
        text = "".join(capsys.readouterr())
        return status, text, json.loads(path.read_text()) if path.exists() else None

    return run


def test_figures_follow_from_the_times(bench, device, tmp_path):
    name = "[bold]$a_$:smile:"
    picture = tmp_path / "chart.png"
    shape = f"name='{name}',{SMALL},causal=true"
    status, text, results = bench("--shape", shape, "--shape", SMALL, "--plot", str(picture))
    assert status == 0, text
    assert name in text
    assert ("on the CPU" in text) == (device.type == "cpu")
    assert picture.read_bytes().startswith(b"\x89PNG")

    ours, peer, *_ = results["rows"][0]["contenders"]
    assert ours["operator"] in text
    assert ours["microseconds"] == pytest.approx(sum(ours["rounds"]) / 2)
    assert ours["tflops"] == pytest.approx(4 * 2 * 16 * (40 * 41 / 2) / ours["microseconds"] / 1e6)
    assert ours["gbps"] == pytest.approx(4 * 2 * 40 * 16 * 2 / ours["microseconds"] / 1e3)
    assert peer["speedup"] == pytest.approx(peer["microseconds"] / ours["microseconds"])
    speedups = [row["contenders"][1]["speedup"] for row in results["rows"]]
    assert results["summary"][0]["mean"] == pytest.approx(sum(speedups) / 2)
    assert results["summary"][0]["worst"] == min(speedups)
    assert results["host_microseconds"]["tilewright"] > 0


def test_a_wrong_result_fails_and_earns_no_ratio(bench, monkeypatch):
    right = tilewright.attention

    def wrong(q, k, v, **options):
        return right(q, k[:, :, :-8], v[:, :, :-8], **options)

    monkeypatch.setattr("tilewright.testing.Problem.operators", lambda *_, **__: ["broken"])
    monkeypatch.setattr(tilewright, "attention", wrong)
    monkeypatch.setattr(command, "time_the_host", lambda *_: {})
    status, text, results = bench("--shape", SMALL)
    assert status == 1
    assert "tilewright is WRONG" in text
    assert results["summary"] == []


def test_refusals_and_shapes_that_are_too_big_let_the_rest_go_on(bench):
    entries = [
        "name=huge,batch=60000,heads=60000,seq=1,dim=128",
        "name=endless,heads=1,seq=10000000,dim=8",
        "name=wide,heads=1,seq=8,dim=600",
        f"name=capped,{SMALL},softcap=5",
        f"name=unequal,{SMALL},value_dim=512,dtype=fp32",
        f"name=plain,{SMALL}",
    ]
    status, text, results = bench(*(word for entry in entries for word in ("--shape", entry)))
    assert status == 0, text
    for words in ("huge: skipped: needs", "endless: skipped: one call", "wide: skipped", "576"):
        assert words in text
    for row in results["rows"][3:5]:
        assert row["contenders"][0]["microseconds"]
        assert row["contenders"][1]["refusal"]
    assert results["summary"][0]["rows"] == 1


def test_each_operator_can_be_timed(bench):
    _, _, results = bench("--shape", SMALL, "--backend", "each", "--peers", "none")
    contenders = results["rows"][0]["contenders"]
    assert contenders
    assert all(one["name"] == one["operator"] and one["microseconds"] for one in contenders)


@pytest.mark.paged
def test_paged_rows_compare_with_each_other_and_with_the_invariant_mode(bench):
    fp8 = f"name=b,{SMALL_PAGED},cache_dtype=e4m3,versus=a"
    words = ["--shape", f"name=a,{SMALL_PAGED}", "--shape", fp8, "--peers", "invariant"]
    status, text, results = bench("paged", *words)
    assert status == 0, text
    first, second = (row["contenders"][0]["microseconds"] for row in results["rows"])
    assert results["rows"][1]["speedup_over_versus"] == pytest.approx(first / second)
    assert results["summary"][0]["contender"] == "invariant"


@pytest.mark.paged
@pytest.mark.parametrize(
    "keys",
    [
        "requests=[[3,1,700]],page=1",
        "requests=[[2,40,40]],pool=head_major",
        "requests=[[2,1,70],[1,1,900],[1,9,20]]",
        "requests=[[2,1,70],[1,30,90]],window=20",
    ],
)
def test_the_peers_without_pages_solve_the_same_problem(bench, device, keys):
    status, text, results = bench("paged", "--shape", f"heads=4,kv_heads=2,dim=64,{keys}")
    assert status == 0, text
    assert "WRONG" not in text
    for peer in results["rows"][0]["contenders"][2:]:
        takes_it = "],[" not in keys or peer["name"] == "fa2-unpaged"
        assert bool(peer["speedup"]) == takes_it, peer


@pytest.mark.paged
@pytest.mark.parametrize("keys", ["page=16", "page=1,sinks=true", "cache_dtype=e4m3,scaled=true"])
def test_a_shared_prefix_is_stored_once_and_raced_with_a_cascade(bench, device, keys):
    text = f"heads=4,kv_heads=2,dim=64,requests=[[3,1,70],[1,9,60]],prefix=48,{keys}"
    status, printed, results = bench("paged", "--shape", text, "--peers", "cascade")
    assert status == 0, printed
    assert results["rows"][0]["contenders"][1]["speedup"]

    shape = shapes.from_flag(paged.SUITE, text, 1)
    (ours,) = paged.SUITE.prepare(shape, Lineup(device, [None], []), 1).contenders
    *_, lengths, table = ours.calls[0].args
    assert lengths.tolist() == [70, 70, 70, 60]
    pages = 48 // shape.page
    assert (table[:, :pages] == table[0, :pages]).all()
    own = sum(-(-(length - 48) // shape.page) for length in (70, 70, 70, 60))
    assert len(table[table >= 0].unique()) == pages + own


def test_a_tree_lets_each_query_see_its_ancestors():
    shape = paged.PagedShape(name="", heads=1, dim=8, requests=((1, 5, 9), (2, 2, 2)), tree=True)
    rows = shape.options(torch.device("cpu"))["tree_mask"]
    seen = [row.nonzero().flatten().tolist() for row in rows]
    assert seen == [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], *[[0], [0, 1]] * 2]


def test_a_row_may_force_a_back_end_unless_the_run_does(bench):
    words = ["--shape", f"{SMALL},backend=reference", "--shape", SMALL, "--peers", "none"]

    def forced(*more):
        rows = bench(*words, *more)[2]["rows"]
        return [row["contenders"][0]["operator"].startswith("reference") for row in rows]

    assert forced() == [True, False]
    assert forced("--backend", "each") == [False, False]


@pytest.mark.paged
@pytest.mark.parametrize("card", ["NVIDIA H100 80GB HBM3", "NVIDIA H200"])
def test_recorded_times_stand_in_only_on_their_card_and_their_shapes(bench, monkeypatch, card):
    monkeypatch.setattr("tilewright.bench.plan.device_name", lambda _: card)
    monkeypatch.setattr(paged, "flash_attention_3", lambda: None)
    _, text, results = bench("paged", "--only", "mixed-small")
    recorded = [one["microseconds"] for one in results["rows"][0]["contenders"] if one["recorded"]]
    assert recorded == ([15.1] if "H100" in card else [])
    assert ("fa3 (recorded)" in text) == ("H100" in card)
    assert "recorded" not in bench("paged", "--shape", f"name=mixed-small,{SMALL_PAGED}")[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--only", "lama"], "--only 'lama'"),
        (["--layers", "2"], "--layers"),
        (["gemm", "model"], "by itself"),
        (["gemm", "sweep"], "by itself"),
        (["sweep", "--shape", SMALL], "its own shapes"),
        (["sweep", "--plot", "chart.png"], "one suite at a time"),
        (["--seed", "0"], "only to the sweep"),
        (["--full"], "only to the sweep"),
        (["sweep", "--full", "--count", "3"], "without --seed and --count"),
        (["gemm", "moe", "--plot", "chart.png"], "one suite at a time"),
        (["--peers", "abacus"], "--peers 'abacus'"),
        (["--shape", SMALL, "--backend", "abacus"], "abacus"),
        (["--plot", "chart.txt"], "--plot"),
        (["--json", "no/such/folder.json"], "--json"),
        (["--shapes", "no-such-file.yaml"], "no-such-file.yaml"),
        (["--shape", f"name=a,{SMALL}"] * 2, "two shapes"),
        (["--shape", f"{SMALL},versus=b"], "versus"),
    ],
    ids=str,
)
def test_bad_flags_are_named(bench, words, cause):
    status, text, _ = bench(*words)
    assert status == 2
    assert cause in text


def test_ceilings_follow_from_the_times(device, monkeypatch):
    def race(timers, *_, **__):
        assert all(timer(1) > 0 for timer in timers)
        return [[900.0, 1100.0]] * len(timers)

    monkeypatch.setattr("tilewright.bench.ceilings.race", race)
    ceilings = command.measure_ceilings(device, 1)
    side, read = (1024, 1 << 29) if device.type == "cpu" else (8192, 1 << 31)
    assert ceilings.matmul_tflops == pytest.approx(2 * side**3 / 1e9)
    assert ceilings.read_gbps == pytest.approx(read / 1e6)


def test_contenders_take_turns_in_windows_of_equal_length():
    log = []
    timers = [lambda passes, time=time: log.append((time, passes)) or time for time in (10, 50)]
    assert timing.race(timers, calls=2, window_ms=4, rounds=2) == [[10, 10], [50, 50]]
    turns = [[(10, 50), (10, 200)], [(50, 10), (50, 40)]]
    assert log[:4] == [(10, 1), (10, 400), (50, 1), (50, 80)]
    assert log[4:] == turns[0] + turns[1] + turns[1] + turns[0]


@pytest.mark.parametrize("window", [None, 1, 7, 100])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 30), (9, 30), (30, 30), (30, 9)])
def test_only_visible_keys_count_as_work(q_len, kv_len, causal, window):
    shape = attention.DenseShape(name="", heads=1, dim=1, seq=q_len, kv_seq=kv_len)
    distance = torch.arange(kv_len - q_len, kv_len)[:, None] - torch.arange(kv_len)
    seen = ((distance >= 0) | (not causal)) & (distance <= (window or 999))
    assert replace(shape, causal=causal, window=window).flops() == 4 * seen.sum()


def test_the_gpu_workloads():
    dense, steps = (shapes.built_in(m.SUITE, torch.device("cuda")) for m in (attention, paged))
    assert [shape.group for shape in dense] == ["judge"] * 6 + ["model"] * 7 + ["options"] * 7
    assert [s.name for s in steps if s.group == "serving"] == list(paged.SUITE.recorded["fa3"])
    traffic = {shape.name: shape.traffic() for shape in steps}
    assert traffic["decode-64x4k"] == 2**30 + 2**20
    assert traffic["decode-64x4k-fp8"] == 2**29 + 2**20
    assert traffic["mla-16"] == 2 * 64 * (4096 * 576 + 16 * (576 + 512))
    assert traffic["decode-64x16k-shared"] == 4096 * (16384 + 64 * 256) + 2**20
    options = {shape.name: shape for shape in (*dense, *steps) if shape.group == "options"}
    twins = {shape.versus for shape in options.values()} - {None}
    assert twins == {name for name, shape in options.items() if not shape.versus}
    assert options["documents-8k"].flops() == options["causal-16x1k"].flops()
    assert options["blocks-8k"].flops() == options["plain-16x1k"].flops()
    assert options["documents-8k"].traffic() == options["causal-16x1k"].traffic() + 2 * 8192**2


def test_the_sweep_is_seeded_and_each_shape_can_be_typed_again():
    gpu = torch.device("cuda")
    drawn = sweep.draw(0, 200, gpu)
    assert sum(map(len, drawn.values())) == 200
    assert sweep.draw(0, 10, gpu)["gemm"] == drawn["gemm"][:3] != sweep.draw(1, 10, gpu)["gemm"]
    for module in (attention, paged, gemm, grouped, moe):
        for shape in drawn[module.SUITE.name]:
            again = shapes.from_flag(module.SUITE, shapes.as_flag(shape), 1)
            assert replace(again, name=shape.name, group=shape.group) == shape


def test_the_sweep_lists_the_shapes_that_lose_to_their_best_peer(bench, monkeypatch):
    def race(timers, *_):
        peer = next(peer_times)
        return [[10.0], *[[50.0]] * (len(timers) - 2), [peer]]

    small = [attention.DenseShape(name=name, heads=2, seq=40, dim=64) for name in "abc"]
    drawn = {"attention": small, "gemm": [gemm.GemmShape(name="d", m=8, n=32, k=48)]}
    peer_times = iter([8.0, 9.5, 5.0, 20.0])
    monkeypatch.setattr(sweep, "draw", lambda *_: drawn)
    monkeypatch.setattr("tilewright.bench.runner.race", race)
    status, text, results = bench("sweep", "--count", "4")
    assert status == 0, text
    assert [len(suite["rows"]) for suite in results] == [3, 1]
    assert re.search(r"^all +4 +0.934 +0.500 +2.000", text, re.MULTILINE)
    cliffs = re.findall(r"^(0\.\d+) (\w): \S+ 10.0 us, \w+ (\S+) us", text, re.MULTILINE)
    assert cliffs == [("0.500", "c", "5"), ("0.800", "a", "8")]
    assert text.endswith("attention --shape 'heads=2,dim=64,seq=40'\n")


def test_each_combination_can_be_typed_again_and_the_covering_few_have_every_trait():
    every = combinations.every(torch.device("cuda"))
    few = combinations.covering(every)
    assert len({one.shape.name for one in every}) == len(every) > 20 * len(few)
    traits = [set().union(*map(combinations.traits, listed)) for listed in (every, few)]
    assert traits[0] == traits[1]
    twins = {one.shape.name: one for one in few if not one.shape.versus}
    for one in few:
        twin = twins[one.shape.versus or one.shape.name]
        assert (twin.model, twin.step, twin.options, twin.types) == (*one[:2], "", "bf16")
        assert max(one.shape.flops() / 650e6, one.shape.traffic() / 3.1e6) > 30, "microseconds"
        again = shapes.from_flag(combinations.suite_of(one.shape), shapes.as_flag(one.shape), 1)
        assert replace(one.shape, name=again.name, group=again.group, versus=None) == again


def test_the_combinations_give_right_results(bench, device):
    only = "combinations" if device.type == "cpu" else "gptoss-*"
    status, text, (results,) = bench("sweep", "--only", only, "--window", "0.01", "--rounds", "1")
    assert status == 0, text
    assert results["suite"] == "combinations"
    assert all(row["contenders"][0]["microseconds"] for row in results["rows"])
    assert "0 failed and 0 were skipped" in text


def test_a_combination_is_held_against_its_twin_or_its_floor(bench, monkeypatch):
    def race(*_):
        if (time := next(times)) is None:
            raise RuntimeError("no luck")
        return [[time]]

    # Under the fixture's ceilings, the floor is 2.56 us in bf16, and about half that over fp8.
    plain = paged.PagedShape(name="a", group="g", heads=1, dim=64, requests=((1, 1, 999),))
    fp8 = replace(plain, cache_dtype=torch.float8_e4m3fn, versus="a")
    rows = [plain, *(replace(fp8, name=name) for name in "bcd"), replace(plain, name="e")]
    listed = [combinations.Combination("", "", "", "", 16, shape) for shape in rows]
    times = iter([3.2, 1.6016, None, 3.2032, 4.096])
    monkeypatch.setattr(combinations, "every", lambda _: listed)
    monkeypatch.setattr("tilewright.bench.runner.race", race)
    status, text, (results,) = bench("sweep", "--full", "--only", "b,c,d,e")
    assert status == 1
    assert "c: FAILED: no luck" in text
    justified = [row["justified_microseconds"] for row in results["rows"]]
    assert justified == pytest.approx([2.56, 1.6016, 1.6016, 1.6016, 2.56])
    worst = re.findall(r"^(\w) +\S+ +(twin|floor) .* (\S+)$", text, re.MULTILINE)
    assert worst == [
        ("d", "twin", "2.00"),
        ("e", "floor", "1.60"),
        ("a", "floor", "1.25"),
        ("b", "twin", "1.00"),
    ]
    assert text.endswith("1 failed and 0 were skipped. Over 1.5 times what is justified: 2.\n")


PRODUCTS = """
gemm:
  - {name: plain, m: 8, n: 32, k: 48}
  - {name: turned, m: 8, n: 32, k: 48, dtype: fp16, a_order: column, b_order: row}
  - {name: blocks, m: 8, n: 256, k: 384, dtype: e4m3}
  - {name: exact, m: 24, n: 32, k: 48, dtype: int8}
  - {name: lines, m: 16, n: 32, k: 48, dtype: e4m3, scales: line}
grouped:
  - {name: plain, groups: 3, rows: 20, n: 32, k: 48}
  - {name: blocks, groups: 3, rows: 20, n: 130, k: 144, dtype: e4m3}
moe:
  - {name: plain, tokens: 3, experts: 4, top_k: 2, hidden: 64, width: 32}
  - {name: blocks, tokens: 3, experts: 4, top_k: 2, hidden: 128, width: 128, dtype: e4m3}
"""


def test_the_product_suites_run_together(bench, tmp_path):
    (tmp_path / "shapes.yaml").write_text(PRODUCTS)
    status, text, results = bench("gemm", "grouped", "moe", f"--shapes={tmp_path}/shapes.yaml")
    assert status == 0, text
    assert "WRONG" not in text
    work = {"gemm": 2 * 8 * 32 * 48, "grouped": 2 * 20 * 32 * 48, "moe": 6 * 3 * 2 * 64 * 32}
    assert [suite["suite"] for suite in results] == list(work)
    for suite in results:
        assert all(row["contenders"][0]["microseconds"] for row in suite["rows"])
        ours, peer = suite["rows"][0]["contenders"]
        assert ours["tflops"] * ours["microseconds"] * 1e6 == pytest.approx(work[suite["suite"]])
        assert peer["microseconds"], peer


def test_a_peer_that_fails_is_noted_and_a_wrong_product_is_caught(bench, monkeypatch):
    def fail(*_):
        raise KeyError("no kernel today")

    monkeypatch.setattr(torch, "mm", fail)
    status, text, _ = bench("gemm", "--shape", "m=8,n=32,k=48")
    assert status == 0
    assert "refused: 'no kernel today'" in text

    right = tilewright.gemm
    monkeypatch.setattr("tilewright.testing.Product.operators", lambda *_, **__: ["broken"])
    monkeypatch.setattr(tilewright, "gemm", lambda a, b, **_: right(a[:, 1:], b[1:]))
    status, text, _ = bench("gemm", "--shape", "m=8,n=32,k=48")
    assert status == 1
    assert "tilewright is WRONG" in text


@pytest.mark.parametrize(("module", "rows"), [(gemm, 41), (grouped, 18), (moe, 4)])
def test_every_recorded_time_has_its_row(module, rows):
    names = {shape.name for shape in shapes.built_in(module.SUITE, torch.device("cuda"))}
    recorded = [name for times in module.SUITE.recorded.values() for name in times]
    assert len(names & set(recorded)) == len(recorded) == rows
    assert shapes.built_in(module.SUITE, torch.device("cpu"))


@pytest.mark.parametrize("weights", ["int4", "int4-zeros", "mxfp4", "nvfp4", "e4m3", "int8"])
def test_narrow_weights(bench, weights):
    sizes = {"gemm": "m=2,n=32,k=128", "moe": "tokens=2,experts=2,top_k=1,hidden=128,width=128"}
    for suite, size in sizes.items():
        status, _, results = bench(suite, "--shape", f"{size},weights={weights}")
        assert status == 0
        assert results["rows"][0]["shape"]["weights"] == weights


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=str)
@pytest.mark.parametrize("weights", ["int4", "int4-zeros"])
def test_the_int4_peer_solves_the_same_problem(bench, weights):
    shape = f"m=2,n=256,k=512,weights={weights}"
    _, _, results = bench("gemm", "--shape", shape, "--peers", "torch-int4")
    _, peer = results["rows"][0]["contenders"]
    assert (peer["refusal"], peer["fault"]) == (None, None)


def test_a_quantized_product_races_the_two_calls(bench):
    status, _, results = bench("gemm", "--shape", "m=4,n=256,k=128,dtype=e4m3,quantized=true")
    found = [(each["name"], each["fault"]) for each in results["rows"][0]["contenders"]]
    assert (status, found) == (0, [("tilewright", None), ("separate", None)])


def test_an_int4_peer_that_cannot_run_is_refused():
    problem = gemm_problem(2, 64, 128, Operands(scheme=Scheme()))
    assert "CPU" in int4_peers.contender("torch-int4", [problem]).refusal


def test_the_experts_that_count_as_traffic_are_those_that_are_chosen():
    shape = moe.LayerShape(name="", tokens=32, experts=128, top_k=4, hidden=8, width=8)
    assert shape.traffic() == 2 * (82 * 3 * 64 + 2 * 32 * 8)
    case = moe.SUITE.prepare(shape, Lineup(torch.device("cpu"), [None], []), 3)
    assert [len(call.args[3].unique()) for call in case.contenders[0].calls] == [82] * 3


@pytest.mark.parametrize("words", [[], ["--backend", "each"]], ids=["plain", "each"])
def test_a_row_that_no_operator_supports_is_skipped(bench, monkeypatch, words):
    listed = tilewright.supported_operators
    monkeypatch.setattr(
        tilewright,
        "supported_operators",
        lambda call, a, b, **options: listed(call, a, b, **options) * torch.is_tensor(b),
    )
    rows = ["--shape=m=2,n=8,k=32,weights=mxfp4", "--shape=m=2,n=8,k=32"]
    status, text, _ = bench("gemm", "--cpu", *rows, *words)
    assert status == 0
    assert "no operator supports this shape" in text


def test_only_groups_with_rows_count_as_traffic():
    shape = grouped.GroupedShape(name="", groups=100, rows=1, n=16, k=32)
    assert shape.traffic() == 2 * (32 + 16 * 32 + 16)
