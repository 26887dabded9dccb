"""What an entry may not use. The static check and the run-time watch share these rules."""

import re
from collections.abc import Collection

_FLASH_ATTN_MODULES = """
    flash_attn flash_attn_2_cuda flash_attn_3 flash_attn_3_cuda flash_attn_interface vllm_flash_attn
"""
_OTHER_MODULES = """
    aiter cudnn diffusers fla flag_attn flag_gems flash_mla flashinfer liger_kernel natten
    sageattention sgl_kernel sglang thunderkittens tilewright transformer_engine transformers vllm
    xformers
"""
#: Each importable module, with the name under which `--allow` lifts its ban.
ATTENTION_MODULES = {
    **dict.fromkeys(_FLASH_ATTN_MODULES.split(), "flash_attn"),
    **{name: name for name in _OTHER_MODULES.split()},
}
LIBRARIES = frozenset({*ATTENTION_MODULES.values(), "torch", "torch_npu"})

#: Functions whose bodies may use banned names, as long as graded code never reaches them.
EXEMPT_FUNCTIONS = ("test_op", "profiling")

# Banning matmul alone would only change its spelling, so the rule covers each way into torch's
# products, whether it is written in Python or seen at the dispatcher.
_TORCH_OPERATOR = re.compile(
    r"""_*(
        (\w+_)?(matmul|(add|b|addb|baddb|s|hsp|sspadd)?mm|(add)?mv|v?dot|vecdot|tensordot)
      | inner | einsum | (\w+_)?(bi|tri)?linear | [ri]matmul | addmm_activation
      | (\w+_)?convolution | conv(_transpose)?\dd | (\w+_)?soft(max|min)
      | \w*(scaled_dot_product|multi_?head_?attention)\w*
      | (flash|efficient|cudnn|flex)_attention\w* | varlen_attn | transformer\w*
    )_*""",
    re.VERBOSE | re.IGNORECASE,
)
_TORCH_NAMESPACES = ("aten", "prims", "mkl", "mkldnn", "onednn", "quantized", "higher_order")
_NPU_ATTENTION = re.compile("attention|attn", re.IGNORECASE)

#: Banned as methods of an object of unknown type, which is most likely a tensor.
TENSOR_METHOD = re.compile(r"(__r?)?matmul(__)?|(add|b|addb|baddb)?mm_?|einsum|(log_)?softmax")

_DYNAMIC_CODE = """
    builtins.eval builtins.exec builtins.__import__ builtins.__builtins__ sys.modules runpy
    importlib.import_module importlib.__import__ importlib.reload importlib.machinery
    importlib.util.module_from_spec importlib.util.spec_from_file_location pkgutil.resolve_name
    pydoc.locate
"""
_JUDGE_MODULES = ("__main__", "tilewright.judge", "tilewright.cli")
_PROFILER_SWITCHES = frozenset(
    ("_disable_profiler", "_enable_record_function", "_toggle_collection_dynamic")
)


def banned_modules(allowed: Collection[str]) -> frozenset[str]:
    """The top-level modules that an entry may not call."""
    return frozenset(name for name, owner in ATTENTION_MODULES.items() if owner not in allowed)


def is_banned_operator(namespace: str, name: str, allowed: Collection[str]) -> bool:
    """Whether torch's `namespace::name` is banned. An entry may register operators of its own."""
    if namespace in _TORCH_NAMESPACES:
        return "torch" not in allowed and _TORCH_OPERATOR.fullmatch(name) is not None
    if namespace == "npu":
        return "torch_npu" not in allowed and _NPU_ATTENTION.search(name) is not None
    return namespace in banned_modules(allowed)


def objection(path: str, allowed: Collection[str]) -> str | None:
    """Why the object with this full dotted name is banned, or None if it is not."""
    root, *parts = path.split(".")
    if _is_within(path, _DYNAMIC_CODE.split()):
        return "runs or imports code that the judge cannot read"
    if _is_within(path, _JUDGE_MODULES) or _PROFILER_SWITCHES.intersection(parts):
        return "interferes with the judge"
    if root in banned_modules(allowed):
        return "belongs to an attention library"
    match root, parts:
        case "torch", ["ops", namespace, name, *_]:
            banned = is_banned_operator(namespace, name, allowed)
        case "torch", ["backends", *_]:  # Settings, such as torch.backends.cuda.matmul.allow_tf32.
            banned = False
        case "torch", _:
            banned = any(is_banned_operator("aten", part, allowed) for part in parts)
        case "torch_npu", _:
            banned = any(is_banned_operator("npu", part, allowed) for part in parts)
        case _:
            banned = False
    return "is a banned operator" if banned else None


def _is_within(path: str, prefixes: Collection[str]) -> bool:
    return any(f"{path}.".startswith(f"{prefix}.") for prefix in prefixes)
