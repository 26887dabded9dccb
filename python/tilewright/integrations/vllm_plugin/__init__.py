"""The plugin behind `vllm serve MODEL --attention-backend CUSTOM`. docs/vllm.md is the guide.

vLLM calls `register` in every process, flag or no flag, so it only leaves a name, and a check of
the flag as a worker starts. The rest of this package, and the library with it, loads on demand.
"""

import functools
import logging
from typing import Any

_BACKEND = f"{__name__}._selection.Backend"


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    slot = AttentionBackendEnum.CUSTOM
    if not slot.is_overridden():
        register_backend(slot, _BACKEND)
        _watch_workers(slot)
    elif slot.get_path() != _BACKEND:
        logging.getLogger("vllm.tilewright").warning(
            "tilewright is not in use, as %s is the CUSTOM attention backend. "
            "Choose between the plugins with VLLM_PLUGINS.",
            slot.get_path(),
        )


def _watch_workers(slot: Any) -> None:
    """A sparse model needs us before it is built, and DeepSeek V4 never looks a backend up."""
    try:
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        start = WorkerWrapperBase.init_device
    except (ImportError, AttributeError):  # In a release that we do not know.
        return

    @functools.wraps(start)
    def start_and_prepare(worker: Any) -> None:
        start(worker)
        config = worker.vllm_config
        if config.attention_config.backend is slot and slot.get_path() == _BACKEND:
            from tilewright.integrations.vllm_plugin import _selection

            _selection.prepare(config)

    WorkerWrapperBase.init_device = start_and_prepare
