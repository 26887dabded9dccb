"""These tests need vLLM. `./run test vllm_plugin` installs it, in an environment of its own."""

import importlib.util
import os
import sys
from pathlib import Path

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    site = str(Path(__file__).with_name("site"))
    sys.path.insert(0, site)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
        DO_NOT_TRACK="1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="60",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
