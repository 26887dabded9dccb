"""The sizes that a transformers decoder runs, from its config.json."""

import json
import os
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright._files import read_limited
from tilewright._tuning.entries import Entry, TypeFlags, whole_number
from tilewright._tuning.sizes import SCALE_BLOCKS, Attention, Gemm, Size
from tilewright._type_names import PACKED, WIDE_FLOATS, short_name
from tilewright.tune.quantisation import narrow_weights
from tilewright.tune.report import note

_DECODE_CONTEXT = 4096
_LARGEST_DECODE_BATCH = 256
_PAGE_SIZE = 16
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_DENSE_WIDTHS = ("intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim")
_USUAL_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII | re.IGNORECASE)

Layer = tuple[str, int, int]  # A linear layer's name, outputs and inputs.


class _Model:
    """The share of one of `tp` tensor-parallel ranks."""

    def __init__(self, config: dict[str, Any], tp: int) -> None:
        inner = config.get("text_config")
        self.config = config | inner if isinstance(inner, dict) else config
        self._tp = tp
        self.hidden = self.number("hidden_size", "n_embd", "d_model")
        heads = self.number("num_attention_heads", "n_head", "n_heads")
        # Falcon's later configs still say multi_query, which no longer counts there.
        if self.config.get("multi_query") and not self.config.get("new_decoder_architecture"):
            kv_heads = self.number("num_key_value_heads", default=1)
        else:
            kv_heads = self.number("num_key_value_heads", "num_kv_heads", default=heads)
        self.heads = self.share("num_attention_heads", heads)
        # With more ranks than KV heads, each rank keeps a copy of one.
        self.kv_heads = 1 if tp % kv_heads == 0 else self.share("num_key_value_heads", kv_heads)
        self.dim = self.value_dim = self.number("head_dim", default=max(self.hidden // heads, 1))
        self.kv_rank = self.number("kv_lora_rank", default=0)
        if self.kv_rank:
            self.dim = self.number("qk_nope_head_dim") + self.number("qk_rope_head_dim")
            self.value_dim = self.number("v_head_dim")
        self.experts = self.number(*_EXPERTS, default=0)
        self.is_gpt2 = self.config.get("model_type") == "gpt2"

    def number(self, *names: str, default: int | None = None) -> int:
        """The first of these keys that is set."""
        for name in names:
            if value := self.config.get(name):
                try:
                    return whole_number(str(value))
                except ValueError as error:
                    raise ValueError(f"{name} is {reprlib.repr(value)}, but {error}") from None
        if default is None:
            raise ValueError(f"the key {names[0]} is missing")
        return default

    def share(self, name: str, whole: int) -> int:
        if whole % self._tp:
            raise ValueError(f"{name} is {whole}, which --tp {self._tp} does not divide")
        return whole // self._tp

    def attention_layers(self) -> Iterator[Layer]:
        queries, keys = self.heads * self.dim, self.kv_heads * self.dim
        if self.kv_rank:
            rope, q_rank = self.number("qk_rope_head_dim"), self.number("q_lora_rank", default=0)
            if q_rank:
                yield "q_a_proj", q_rank, self.hidden
            yield "q_b_proj" if q_rank else "q_proj", queries, q_rank or self.hidden
            yield "kv_a_proj", self.kv_rank + rope, self.hidden
            yield "kv_b_proj", self.heads * (self.dim - rope + self.value_dim), self.kv_rank
        else:
            yield "qkv_proj", queries + 2 * keys, self.hidden
            yield "q_proj", queries, self.hidden
            yield "kv_proj", keys, self.hidden
        yield "o_proj", self.hidden, self.heads * self.value_dim

    def dense_layers(self) -> Iterator[Layer]:
        widths = {"shared_": self.number("shared_expert_intermediate_size", default=0)}
        if shared := self.number("n_shared_experts", default=0):
            widths["shared_"] = shared * self.number("moe_intermediate_size")
        has_dense = any(map(self.config.get, ("first_k_dense_replace", "mlp_only_layers")))
        if "intermediate_size_mlp" in self.config:  # Llama 4 has a shared expert in any case.
            widths["shared_"] = self.number("intermediate_size")
            has_dense = self.number("interleave_moe_layer_step", default=1) > 1
        if has_dense or not self.experts:
            widths[""] = self.number(*_DENSE_WIDTHS, default=4 * self.hidden)
        for prefix, whole in widths.items():
            if width := self.share("intermediate_size", whole):
                if not self.is_gpt2:
                    yield f"{prefix}gate_up_proj", 2 * width, self.hidden
                yield f"{prefix}up_proj", width, self.hidden
                yield f"{prefix}down_proj", self.hidden, width

    def unquantised_layers(self) -> Iterator[Layer]:
        if self.experts:
            yield "router", self.experts, self.hidden
        if self.number("shared_expert_intermediate_size", default=0):
            yield "shared_expert_gate", 1, self.hidden
        if vocabulary := self.number("vocab_size", default=0):
            yield "lm_head", -(-vocabulary // self._tp), self.hidden

    def expert_layers(self) -> Iterator[Layer]:
        if self.experts:
            whole = self.number("moe_intermediate_size", "intermediate_size")
            width = self.share("the experts' intermediate_size", whole)
            yield "experts.gate_up_proj", 2 * width, self.hidden
            yield "experts.down_proj", self.hidden, width

    def windows(self) -> list[int]:
        """Of the layers, as keys to the left of a query. -1 stands for all."""
        window = self.number("sliding_window", default=0)
        if not window or self.config.get("use_sliding_window") is False:
            return [-1]
        return [-1, window - 1]

    def attention(self, tokens: int, dtype: str) -> Iterator[tuple[str, Attention]]:
        for window in self.windows():
            prefill = Attention(
                heads=self.heads,
                kv_heads=self.kv_heads,
                q_len=tokens,
                kv_len=tokens,
                dim=self.dim,
                value_dim=self.value_dim,
                window=window,
                causal=True,
                dtype=dtype,
            )
            if tokens > 1:
                yield "prefill", prefill
            # A latent cache is read through a view of its keys, which a size cannot describe.
            if tokens <= _LARGEST_DECODE_BATCH and not self.kv_rank:
                limit = self.number("max_position_embeddings", "n_positions", default=1 << 30)
                step = replace(prefill, batch=tokens, q_len=1, page_size=_PAGE_SIZE)
                yield "decode", replace(step, kv_len=min(limit, _DECODE_CONTEXT))


def _templates(model: _Model, flags: TypeFlags) -> tuple[Gemm, Gemm, Gemm]:
    """The types and layouts of the linear layers, the experts, and what is never quantised."""
    named = model.config.get("dtype") or model.config.get("torch_dtype")
    own = named if named in WIDE_FLOATS else "float16"
    a, b, out = (own, own, own) if flags == TypeFlags() else flags.resolved()
    block_scales, group_size, experts_only = flags.block_scales, flags.group_size, False
    quantisation = model.config.get("quantization_config")
    if flags == TypeFlags() and isinstance(quantisation, dict):
        if quantisation.get("quant_method") == "fp8":
            a = b = "float8_e4m3fn"
            block = quantisation.get("weight_block_size")
            group_size = next((side for side in SCALE_BLOCKS if block == [side, side]), 0)
            block_scales = group_size > 0
        elif own != "float32" and (narrow := narrow_weights(quantisation)):
            b, group_size, block_scales, experts_only = narrow
    wide = out if out in WIDE_FLOATS else own
    plain = Gemm(m=1, n=1, k=1, b_column_major=True, a=wide, b=wide, out=wide)
    # GPT-2 stores its weights as [K,N], and every later model as [N,K].
    layer = replace(plain, b_column_major=not model.is_gpt2 or b in PACKED)
    layer = replace(layer, a=a, b=b, out=out, block_scales=block_scales, group_size=group_size)
    return plain if experts_only else layer, layer, plain


def _sizes(model: _Model, flags: TypeFlags, tokens: int) -> Iterator[tuple[str, Size]]:
    layer, experts, plain = _templates(model, flags)
    for name, n, k in (*model.attention_layers(), *model.dense_layers()):
        yield name, replace(layer, m=tokens, n=n, k=k)
    for name, n, k in model.expert_layers():
        rows = tokens * model.number("num_experts_per_tok", "experts_per_token")
        yield name, replace(experts, m=rows, n=n, k=k, groups=model.experts)
    for name, n, k in model.unquantised_layers():
        yield name, replace(plain, m=tokens, n=n, k=k)
    yield from model.attention(tokens, plain.out)


def _caveats(config: dict[str, Any], model: _Model, flags: TypeFlags) -> Iterator[str]:
    """Where the sizes may not be the model's."""
    # transformers may leave a nested key out where it has its class's default, unknown here.
    if isinstance(config.get("text_config"), dict) and not model.kv_rank:
        guesses = {"head_dim": model.dim, "num_key_value_heads": "num_attention_heads"}
        for key, guess in guesses.items():
            if key not in model.config:
                yield f"text_config has no {key}, so it is taken to be {guess}; add it if not"
    _, experts, plain = _templates(model, flags)
    if model.config.get("quantization_config") and flags == TypeFlags() and experts.b == plain.b:
        yield (
            f"this kind of quantization_config is not known, so the sizes are in"
            f" {short_name(plain.a)}; the -dtype flags give other types"
        )
    kinds = model.config.get("layer_types")
    if isinstance(kinds, list) and (others := [k for k in kinds if k not in _USUAL_LAYERS]):
        yield f"layers of the type {reprlib.repr(others[0])} get no sizes of their own"


def _config_path(model: str) -> Path:
    """As in transformers, a file or a folder comes before a model of the same name on the Hub."""
    if (path := Path(model)).exists() or not _HUB_NAME.fullmatch(model):
        return path / "config.json" if path.is_dir() else path
    absent = f"--model {model} is no file or folder here"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(f"{absent}; for a name on the Hub, pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # Its errors, and its HTTP client's, have no other base in common.
        cause = " ".join(str(error).split())
        raise ValueError(f"{absent}, and the Hub gives no config.json for it: {cause}") from None


def model_entries(
    source: str | os.PathLike[str], flags: TypeFlags, tokens: Sequence[int], tp: int
) -> list[Entry]:
    """Each size once, under the name of the first layer that has it."""
    path = _config_path(os.fspath(source))
    data = read_limited(path)
    try:
        if not isinstance(config := json.loads(data), dict):
            raise ValueError("the file must hold a JSON object")
        model, names = _Model(config, tp), dict[Size, str]()
        for count in tokens:
            for name, size in _sizes(model, flags, count):
                names.setdefault(size, name)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"{path}: the JSON nests too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    for text in _caveats(config, model, flags):
        note(f"{path}: {text}")
    return [Entry(size, name) for size, name in names.items()]
