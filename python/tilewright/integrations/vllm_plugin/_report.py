"""The log line that says what runs on what."""

from collections import Counter, defaultdict

from vllm.logger import init_logger

logger = init_logger("vllm.tilewright")  # Under "vllm", it follows the server's log settings.


class Report:
    """Counts a model's layers by kind: ours, and vLLM's by the reason that they stay so.

    A count of 0 stands for layers that were not counted.
    """

    def __init__(self) -> None:
        self._ours: Counter[str] = Counter()
        self._theirs: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, kind: str, refusal: str | None = None, count: int = 1) -> None:
        if refusal is None:
            self._ours[kind] += count
        else:
            self._theirs[kind][refusal] += count

    def __str__(self) -> str:
        ours = [f"{kind} x{count}" for kind, count in self._ours.items()]
        theirs = [
            f"{kind} x{count} ({reason})" if count else f"{kind} ({reason})"
            for kind, reasons in self._theirs.items()
            for reason, count in reasons.items()
        ]
        kept = f"; vLLM keeps {', '.join(theirs)}" if theirs else ""
        return f"runs {', '.join(ours) or 'nothing'}{kept}"
