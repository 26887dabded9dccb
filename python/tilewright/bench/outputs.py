"""The files of `--json` and `--plot`. They are checked before the run, which takes minutes."""

import json
from pathlib import Path

from tilewright._files import RunningResults, is_stream, read_limited, require_writable

_MOST_BYTES = 1 << 28


def check_writable(flag: str, path: Path) -> None:
    try:
        require_writable(path)
    except OSError as error:
        needed = "a writable file in a folder that exists"
        raise ValueError(f"{flag} must name {needed}, not {path}: {error}") from None


class JsonFile(RunningResults):
    """It takes the place of an earlier run's results, and of no other kind of file."""

    def __init__(self, path: Path) -> None:
        check_writable("--json", path)
        if path.exists() and not is_stream(path) and not _holds_only_results(path):
            raise ValueError(f"--json would overwrite {path}, which is not a benchmark's results")
        super().__init__(path)

    def dump(self, content: object) -> None:
        self.save(json.dumps(content, indent=1) + "\n")


def _holds_only_results(path: Path) -> bool:
    try:
        data = read_limited(path, _MOST_BYTES)
        content = json.loads(data) if data.strip() else []
    except (ValueError, RecursionError):
        return False
    return all(
        isinstance(suite, dict) and suite.keys() >= {"suite", "device", "rows"}
        for suite in (content if isinstance(content, list) else [content])
    )
