"""The docs are true to the code: their examples, signatures, commands, files and links."""

import importlib
import inspect
import re
import shlex
from pathlib import Path

import pytest
import torch
from tuning import entries_in

import tilewright as tw
from tilewright import cli
from tilewright.judge.suite import load_suite

DOCS = Path(__file__).parents[2] / "docs"
PAGES = sorted([*DOCS.parent.glob("*.md"), *DOCS.rglob("*.md")])
OPTIONS = (
    "scale=None, window=None, softcap=None, sinks=None, alibi_slopes=None, "
    "batch_invariant=False, out=None, return_lse=False, backend=None"
)


def blocks(language, page=DOCS / "api.md"):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["api.md", "operators.md", "bench.md", "weights.md", "sparse.md"])
def test_the_examples_run(page):
    torch.manual_seed(0)
    examples = blocks("python", DOCS / page)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})


@pytest.mark.parametrize(
    "call",
    [
        *(tw.attention, tw.varlen_attention, tw.paged_attention, tw.write_kv_cache),
        *(tw.merge_attention, tw.gemm, tw.grouped_gemm, tw.moe, tw.quantize),
        tw.gemm_quantize,
        *(tw.rms_norm, tw.rope, tw.append_attention, tw.route, tw.routed_moe),
        *(tw.sparse_attention, tw.write_sparse_cache, tw.index_top_k),
    ],
)
def test_the_signatures_are_the_real_ones(call):
    parameters = inspect.signature(call).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    documented = " ".join(blocks("text")).replace("OPTIONS", OPTIONS)
    assert f"{call.__name__}{bare}" in " ".join(documented.split())


def test_the_size_file_and_the_suite_load(tmp_path):
    path = tmp_path / "example.yaml"
    path.write_text(*blocks("yaml", DOCS / "tune.md"))
    operations = [entry.size.operation for entry in entries_in(path)]
    assert operations == ["gemm", "grouped_gemm", "gemm", "attention", "paged_attention"]
    path.write_text(*blocks("yaml", DOCS / "judge.md"))
    assert load_suite(str(path), "cpu").performance[0].causal


def test_every_command_is_accepted(monkeypatch):
    for name in cli.COMMANDS:
        monkeypatch.setattr(importlib.import_module(f"tilewright.cli.{name}"), "run", lambda _: 0)
    text = "".join(block for page in PAGES for block in blocks("(?:sh|console)", page))
    commands = re.findall(r"(?:^|\s)tilewright (\w.*)", text.replace("\\\n", " "))
    assert len(commands) > 10
    for command in commands:
        assert cli.main(shlex.split(command, comments=True)) == 0


@pytest.mark.parametrize("command", ["tune", "judge", "selftest", "checkup"])
def test_every_flag_is_explained(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    flags = set(re.findall(r"\[(-[\w-]+)", capsys.readouterr().out)) - {"-h"}
    page = (DOCS / f"{command}.md").read_text(encoding="utf-8")
    assert flags
    assert flags - set(re.findall(r"(?<=[` ])-[\w-]+", page)) == set()


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(DOCS.parent)))
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link
