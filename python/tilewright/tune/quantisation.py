"""The narrow weights that a model's `quantization_config` describes."""

from typing import Any, NamedTuple

from tilewright._tuning.sizes import INT4_GROUPS, SCALE_BLOCKS


class NarrowWeights(NamedTuple):
    """They are under the model's own 16-bit inputs. The first fields are those of a size."""

    b: str
    group_size: int = 0
    block_scales: bool = False
    experts_only: bool = False


def narrow_weights(config: dict[str, Any]) -> NarrowWeights | None:
    """None for any kind that is not known."""
    method = config.get("quant_method")
    if method in ("gptq", "awq"):
        bits = config.get("bits", config.get("w_bit"))
        return _int4(config.get("group_size", config.get("q_group_size"))) if bits == 4 else None
    if method == "mxfp4":
        return NarrowWeights("mxfp4", experts_only=True)
    if method == "modelopt":
        return NarrowWeights("nvfp4") if config.get("quant_algo") == "NVFP4" else None
    if method != "compressed-tensors" or not isinstance(
        groups := config.get("config_groups"), dict
    ):
        return None
    kinds = set(map(_compressed, groups.values()))
    return kinds.pop() if len(kinds) == 1 else None


def _int4(group_size: Any) -> NarrowWeights | None:
    return NarrowWeights("int4", int(group_size)) if group_size in INT4_GROUPS else None


def _compressed(group: Any) -> NarrowWeights | None:
    if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
        return None
    kind, strategy = (weights.get("num_bits"), weights.get("type")), weights.get("strategy")
    if kind == (4, "int"):
        return _int4(-1 if strategy == "channel" else weights.get("group_size"))
    if kind == (4, "float") and weights.get("group_size") in (16, 32):
        return NarrowWeights("nvfp4" if weights["group_size"] == 16 else "mxfp4")
    if kind not in ((8, "int"), (8, "float")) or group.get("input_activations"):
        return None
    dtype = "int8" if kind == (8, "int") else "float8_e4m3fn"
    for side in SCALE_BLOCKS if strategy == "block" else ():
        if weights.get("block_structure") == [side, side]:
            return NarrowWeights(dtype, side, block_scales=True)
    return NarrowWeights(dtype) if strategy in ("tensor", "channel") else None
