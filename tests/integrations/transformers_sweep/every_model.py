"""Builds a tiny random model of any type in transformers, from the names of its settings."""

import functools
import importlib
import inspect
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import configuration_auto, modeling_auto

VOCABULARY, HIDDEN, HEADS, HEAD_DIM, IMAGE, PATCH = 128, 64, 4, 16, 32, 8
MOST_PARAMETERS = 20_000_000
# The first pattern that matches an integer setting's whole name gives its value.
SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"indexer_kv_heads": 1,
    r"(.*_)?(num_key_value_heads|num_kv_heads|n_kv_heads?|kv_n_heads)": "kv heads",
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_DIM // 2,
    r"(.*_)?(head_dim|head_size)|d_kv|kv_channels": "head",
    r"(.*_)?(attention_heads|num_heads|n_heads?)|num_heads_.*": HEADS,
    r"(.*_)?(intermediate|ffn|ffn_hidden|mlp|ff)_(size|dim)(_.*)?|d_ff|n_inner": 32,
    r".*(hidden_(size|dim)|embed_dim|embedding_(size|dim))|d_model|n_embd|dim": "hidden",
    r"hidden_size_per_layer_input|.*lora_rank|projection_dim": 16,
    r"(.*_)?(experts_per_tok(en)?|top_k_experts)|moe_k|moe_top_?k": 2,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 4,
    r"index_topk|indexer_budget|prediction_length": 8,
    r"indexer_compress_ratio|n_shared_experts": 2,
    r"(mamba_)?chunk_size|ssm_state_size|mamba_d_state": 8,
    r"upsample_groups": 1,
    r"image_size": IMAGE,
    r"patch_size": PATCH,
}
DEPTHS = r"(num_|n_)?(hidden_|encoder_|decoder_|transformer_)*(layers|layer)|depth"
# Any other setting that looks like a width, and is large, becomes HIDDEN.
WIDTHS = r".*(dim|_size|channels|filters|_features)"


@dataclass
class Way:
    """One way to shrink a config. Where a model rejects one, the next is tried."""

    fill: bool = False  # Sizes that default to None are given too.
    grouped: bool = True  # There are fewer KV heads than query heads.
    deep: bool = False  # The layers stay, as other settings count on their number.
    head_dim: int = HEAD_DIM  # Multimodal rotary embeddings have sections of a set size.
    widths: bool = True


WAYS = (
    Way(),
    Way(fill=True),
    Way(grouped=False, widths=False),
    Way(head_dim=128),
    Way(head_dim=64),
    Way(deep=True, fill=True, grouped=False),
)
_HYBRID = {"num_hidden_layers": 2, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_chunk_size": 8}
# Settings that no rule finds.
EXCEPTIONS = {
    "bamba": {**_HYBRID, "attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": VOCABULARY},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    # With few heads, ReLU leaves many keys tied at 0, and `eager` picks any of them.
    **{name: {"index_n_heads": 32} for name in ("deepseek_v32", "deepseek_v4")},
    "dory": {
        "num_hidden_layers": 4,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "n_recurrent_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "glm5_next_text": {"index_kpool": 2},
    "granitemoehybrid": {**_HYBRID, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64},
    "kolibri1_1": {"index_num_heads": 1},
    "longcat_flash": {"head_dim": HEAD_DIM // 2},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {"n_groups": 1, "chunk_size": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


@functools.cache
def model_types():
    """The types whose source uses transformers' attention or experts interface."""
    models = Path(transformers.__file__).parent / "models"
    uses = re.compile("ALL_ATTENTION_FUNCTIONS|use_experts_implementation")
    folders = {
        path.parent.name
        for path in models.glob("*/modeling_*.py")
        if uses.search(path.read_text(encoding="utf-8"))
    }
    return sorted(name for name in CONFIG_MAPPING.keys() if _folder(name) in folders)  # noqa: SIM118


def _folder(model_type):
    return configuration_auto.model_type_to_module_name(model_type)


def _kept_layers(settings, depth):
    """The first layer of each kind, and at least two."""
    lists = [x for x in settings.values() if isinstance(x, list | tuple) and len(x) == depth]
    kinds = [str([x[layer] for x in lists]) for layer in range(depth)]
    return sorted({0, 1, *(kinds.index(kind) for kind in kinds)})[:5]


def _size(name, value, way):
    """The small value of an integer setting, or None to leave it."""
    if re.search(r"token_(id|index)$|^(pad|bos|eos)_index$", name):
        return value and (value if value < 8 else VOCABULARY - 1 - value % 24)
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
    if size is None:
        return HIDDEN if way.widths and re.fullmatch(WIDTHS, name) and (value or 0) >= 256 else None
    if size == "kv heads":
        return HEADS // 2 if way.grouped else HEADS
    return {"head": way.head_dim, "hidden": HEADS * way.head_dim}.get(size, size)


def _shrink(config, way):
    kind = type(config)
    fields = inspect.signature(kind.__init__).parameters
    settings = {name: value for name, value in vars(config).items() if name in fields}
    small = {}
    for name, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            small[name] = _shrink(value, way)
        elif type(value) is int and value > 0 and re.fullmatch(DEPTHS, name):
            kept = range(value) if way.deep else _kept_layers(settings, value)[:value]
            small[name] = len(kept)
            for other, each in settings.items():
                if isinstance(each, list | tuple) and len(each) == value > 4:
                    small[other] = [each[layer] for layer in kept]
        elif (type(value) is int and value > 0) or (value is None and way.fill):
            size = _size(name, value, way)
            if size is not None:
                small[name] = size
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = HEADS
        small.pop("head_dim", None)
    if "pad_token_id" in fields and settings.get("pad_token_id") is None:
        small["pad_token_id"] = 0
    return kind(**small | EXCEPTIONS.get(config.model_type, {}))


def model_class(model_type):
    """None if the type is only the settings of some model's part."""
    module = importlib.import_module(f"transformers.models.{_folder(model_type)}")
    config_class = CONFIG_MAPPING[model_type]
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "")
    plain = modeling_auto.MODEL_MAPPING_NAMES.get(model_type, "")
    plain = plain if isinstance(plain, str) else plain[0]
    for name in (plain, causal, *sorted(dir(module), key=len)):
        if "PreTrained" in name or not re.search("Model|For|Encoder|Decoder|Transformer", name):
            continue
        found = getattr(module, name, None)
        is_model = inspect.isclass(found) and issubclass(found, PreTrainedModel)
        if is_model and (found.config_class is config_class or name in (plain, causal)):
            return found
    return None


def build(model_type, way):
    """An `eager` model in fp32."""
    kind, config = model_class(model_type), _shrink(CONFIG_MAPPING[model_type](), way)
    total = 0

    def count(module, name, parameter):
        nonlocal total
        total += parameter.numel()
        if total > MOST_PARAMETERS:
            raise MemoryError(f"not tiny, at {type(module).__name__}.{name} {parameter.shape}")

    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        model = kind._from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
    model.float().eval().requires_grad_(False)
    # Stock initial values leave attention nearly uniform, and shut some branches altogether.
    for parameter in filter(torch.is_floating_point, model.parameters()):
        if parameter.dim() > 1:
            inputs = parameter[0].numel() if parameter.dim() > 3 else parameter.shape[-1]
            parameter.normal_(std=max(inputs, 16) ** -0.5)
        else:
            parameter.nan_to_num_(0, 0, 0).add_(torch.rand_like(parameter) / 4)
    return model


def possible_inputs(model):
    """Guesses at a batch of two for the model, from the names of its arguments."""
    config, names = model.config, inspect.signature(model.forward).parameters

    def setting(*choices, default):
        configs = (config, *(getattr(config, name) for name in config.sub_configs))
        found = (getattr(each, name, None) for name in choices for each in configs)
        return next((value for value in found if type(value) is int), default)

    ids = torch.randint(8, VOCABULARY - 32, (2, 16))
    side, channels = setting("image_size", default=IMAGE), setting("num_channels", default=3)
    image = torch.randn(2, channels, min(side, 256), min(side, 256))
    bins = setting("num_mel_bins", "input_feat_per_channel", "feature_size", default=80)
    frames = 2 * setting("max_source_positions", default=32)
    patch = 3 * setting("temporal_patch_size", default=1) * PATCH**2
    patches, grid = torch.randn(32, patch), torch.tensor([[1, 4, 4]] * 2)
    video = image[:, None].expand(
        -1, setting("num_frames", "frames_per_clip", default=2), -1, -1, -1
    )
    series = (2, setting("context_length", default=32), setting("num_input_channels", default=1))
    guesses = [
        {"input_ids": ids},
        {"input_ids": ids, "pixel_values": image},
        {"pixel_values": image},
        {"pixel_values": video},
        {"pixel_values_videos": video},
        {"pixel_values": image, "input_ids": ids, "qformer_input_ids": ids},
        {"hidden_states": patches, "grid_thw": grid},
        {"pixel_values": patches, "grid_thw": grid},
        {"input_features": torch.randn(2, bins, frames)},
        {"input_features": torch.randn(2, 64, bins)},
        {"input_values": torch.randn(2, 4000)},
        {"input_values": torch.randn(2, 1, 4000)},
        {"past_values": torch.randn(series)},
        {"past_values": torch.randn(2, 64)},
        {"inputs_embeds": torch.randn(2, 16, HIDDEN)},
    ]
    decoder = {"decoder_input_ids": ids[:, :5]} if "decoder_input_ids" in names else {}
    required = {name for name, x in names.items() if x.default is x.empty} - {"kwargs", "args"}
    return [guess | decoder for guess in guesses if required <= guess.keys() <= names.keys()]
