"""The one YAML reader, and the one way to write a result."""

import os
import stat
import subprocess
import sys

import pytest
from full_disk import full_disk

from tilewright._files import RunningResults, read_yaml, write_atomically


def read(tmp_path, contents, **options):
    path = tmp_path / "file.yaml"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_yaml(path, **options)


def test_scalars_are_read_as_people_mean_them(tmp_path):
    text = "[024, 089, 1_024, -3, 1e-2, .5, True, no, ~, N, '024', 1:30, 2024-01-02]"
    values = [24, 89, 1024, -3, 0.01, 0.5, True, False, None, "N", "024", "1:30", "2024-01-02"]
    assert [(type(v), v) for v in read(tmp_path, text)] == [(type(v), v) for v in values]
    assert read(tmp_path, "[007, no, ' a ']", as_text=True) == ["007", "no", "a"]
    assert read(tmp_path, "# nothing\n") is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_merges_and_lines_in_any_unicode(tmp_path, encoding):
    text = "- &a {M: 1, n: é}\r\n- &b {m: 2, k: 3}\r\n- {<<: [*a, *b], K: 4}\r\n"
    entries = read(tmp_path, text.encode(encoding))
    assert (entries[2], entries.lines) == ({"m": 1, "n": "é", "k": 4}, [1, 2, 3])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("m: 1\nM: 2", "line 2: the key 'M' is given twice"),
        ("a: [1\nb: 2", "line 1 to 2: not valid YAML"),
        ("a: 1\n---\na: 2", "expected a single document"),
        (b"a: \xe9t\xe9", "not UTF-8"),
        ("- a: 1\n  b:\xa02\n  c: 3", r"line 2 to 3: not valid YAML: .*'  b:\\xa02'"),
        ("- a:\xa01\n  b: 2", r"line 2: not valid YAML: .*'- a:\\xa01'"),
        ("[1]: 2", "a key must be a word"),
        ("<<: 1", "must merge a mapping"),
        ("&a [*a]", "at most 8 deep"),
        pytest.param("[" * 10**5, "nest", id="deep"),
        pytest.param("- 1\n" * 10_001, "at most 10000 entries", id="long"),
        pytest.param("#" * (9 << 20), "at most 8 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, contents, message):
    with pytest.raises(ValueError, match=rf"file\.yaml.*{message}"):
        read(tmp_path, contents)


def test_a_write_keeps_the_mode_and_the_link(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to(file.name)
    write_atomically(link, "first")
    file.chmod(0o640)
    write_atomically(link, "é\r\n")
    assert link.is_symlink() and file.read_bytes() == "é\r\n".encode()
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    file = tmp_path / "file"
    file.write_text("old")
    with pytest.raises(OSError) as raised, full_disk(100):
        write_atomically(file, bytes(1000))
    assert raised.value.filename == str(file)
    assert file.read_text() == "old" and list(tmp_path.iterdir()) == [file]


def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    write_atomically(f"/dev/fd/{writer}", "through")
    os.close(writer)
    with os.fdopen(reader) as pipe:
        assert pipe.read() == "through"


@pytest.mark.parametrize(("mode", "kept"), [("w", ""), ("a", "old\n")])
def test_redirected_output_keeps_its_order(tmp_path, mode, kept):
    log = tmp_path / "log"
    log.write_text("old\n")
    program = (
        "import sys; from tilewright._files import write_atomically\n"
        "print(1); write_atomically('/dev/stdout', '2\\n'); print('torch' in sys.modules)"
    )
    with log.open(mode) as output:
        subprocess.run([sys.executable, "-c", program], stdout=output, check=True)
    assert log.read_text() == f"{kept}1\n2\nFalse\n"


def test_earlier_results_stay_until_a_run_finishes(tmp_path):
    def run(text, finished):
        results = RunningResults(tmp_path / "a.csv")
        results.save(text)
        assert results.path.read_text() == text
        results.close(finished)
        return {path.name: path.read_text() for path in tmp_path.iterdir()}

    assert run("1", finished=False) == {"a.csv": "1"}
    assert run("2", finished=False) == {"a.csv": "1", "a.partial.csv": "2"}
    assert run("3", finished=True) == {"a.csv": "3", "a.partial.csv": "2"}
