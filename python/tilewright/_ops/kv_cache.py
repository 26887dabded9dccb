"""Writes to a paged cache."""

from torch import Tensor

from tilewright._autocast import promote
from tilewright._calls import operation
from tilewright._parameters import Scale


@operation(promote("k", "v"))
def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    backend: str | None = None,
) -> None:
    """Stores new keys and values, divided by their scales and rounded to the caches' type.

    Args:
        k: [T, Hkv, D].
        v: [T, Hkv, Dv].
        k_cache: [pages, page_size, Hkv, D].
        v_cache: [pages, page_size, Hkv, Dv].
        slots: [T]. Each token's page * page_size + offset. A negative slot is skipped.
    """
