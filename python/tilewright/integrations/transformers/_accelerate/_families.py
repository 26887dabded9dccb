"""The families of models whose code we know, and how each differs from Llama."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tilewright.integrations.transformers._accelerate._stock import class_name


@dataclass(frozen=True)
class Family:
    folder: str
    prefix: str
    model: str = "Model"
    # Which layers slide: none, all if the config has a window, or those that `layer_types` names.
    sliding: Literal["none", "all", "by_type"] = "by_type"
    head_norms: bool = False
    # Norms scale by 1 + weight, and also follow attention and the MLP.
    gemma_norms: bool = False
    # A norm's result is promoted to its weight's type.
    norms_promote: bool = True
    softcap: bool = False
    sinks: bool = False
    experts: bool = False
    rope_by_type: bool = False
    # With use_cache=False, its output leaves out a cache that it was given.
    hides_unused_cache: bool = False

    @cached_property
    def file(self) -> str:
        return f"transformers.models.{self.folder}.modeling_{self.folder}"

    @cached_property
    def stem(self) -> str:
        """How the full name of each of its classes begins."""
        return f"{self.file}.{self.prefix}"

    @cached_property
    def layer(self) -> str:
        return f"{self.stem}DecoderLayer"

    def windows(self, config: Any) -> list[int | None]:
        """For each layer, how many keys a query sees, its own included."""
        if self.sliding != "by_type":
            window = config.sliding_window if self.sliding == "all" else None
            return [window] * int(config.num_hidden_layers)
        window = config.sliding_window
        return [window if kind == "sliding_attention" else None for kind in config.layer_types]


_FAMILIES = {
    family.stem + family.model: family
    for family in (
        Family("llama", "Llama", sliding="none"),
        Family("mistral", "Mistral", sliding="all", hides_unused_cache=True),
        Family("qwen2", "Qwen2", hides_unused_cache=True),
        Family("qwen3", "Qwen3", head_norms=True, hides_unused_cache=True),
        Family("qwen3_moe", "Qwen3Moe", sliding="all", head_norms=True, experts=True),
        Family("gemma2", "Gemma2", gemma_norms=True, norms_promote=False, softcap=True),
        Family(
            "gemma3",
            "Gemma3",
            "TextModel",
            head_norms=True,
            gemma_norms=True,
            norms_promote=False,
            rope_by_type=True,
        ),
        Family("gpt_oss", "GptOss", norms_promote=False, sinks=True, experts=True),
    )
}


def family_of(decoder: Any) -> Family | None:
    """A decoder is the module that holds the embedding, the layers and the final norm."""
    return _FAMILIES.get(class_name(decoder))
