import os


def load_tuning(path: str | os.PathLike[str] | None) -> None:
    raise NotImplementedError


def load_from_environment() -> None:
    pass
