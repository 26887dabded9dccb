"""Where a child process starts. Its sandbox, then its job, arrive pickled on standard input."""

import faulthandler
import pickle
import socket
import sys

from tilewright.judge.sandbox import Sandbox


def main() -> None:
    """Serves the judge's requests until it kills this process."""
    faulthandler.enable()
    sandbox: Sandbox | None = pickle.load(sys.stdin.buffer)
    if sandbox is not None:
        sandbox.enter()
    from tilewright.judge.worker import Worker, serve  # Imports torch, which starts threads.

    worker = Worker(pickle.load(sys.stdin.buffer))
    if sandbox is not None:
        sandbox.seal()
    serve(worker, socket.socket(fileno=int(sys.argv[1])))


if __name__ == "__main__":
    main()
