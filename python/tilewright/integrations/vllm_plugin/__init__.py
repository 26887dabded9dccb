"""The plugin behind `vllm serve MODEL --attention-backend CUSTOM`. docs/vllm.md is the guide.

vLLM calls `register` in every process, flag or no flag, so it only leaves a name. The rest of this
package, and the library with it, loads when vLLM looks that name up.
"""

import logging

_BACKEND = f"{__name__}._selection.Backend"


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    slot = AttentionBackendEnum.CUSTOM
    if not slot.is_overridden():
        register_backend(slot, _BACKEND)
    elif slot.get_path() != _BACKEND:
        logging.getLogger("vllm.tilewright").warning(
            "tilewright is not in use, as %s is the CUSTOM attention backend. "
            "Choose between the plugins with VLLM_PLUGINS.",
            slot.get_path(),
        )
