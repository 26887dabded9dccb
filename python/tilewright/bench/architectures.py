"""The sizes of published models, from which the sweep draws its shapes."""

from typing import NamedTuple


class Decoder(NamedTuple):
    """A language model."""

    name: str
    hidden: int
    heads: int
    kv_heads: int
    dim: int
    width: int  # Of the feed-forward layer, or of one expert.
    vocabulary: int
    splits: tuple[int, ...]  # The numbers of GPUs over which it is commonly served.
    window: int | None = None  # In some of its layers.
    experts: int = 0
    top_k: int = 0
    value_dim: int | None = None  # Of latent attention, which takes this form for a prompt.


class Encoder(NamedTuple):
    """A model in which every token sees every other."""

    name: str
    hidden: int
    heads: int
    width: int
    lengths: tuple[int, ...]
    text: int | None = None  # The keys of its cross attention.


DECODERS = (
    Decoder("llama2-7b", 4096, 32, 32, 128, 11008, 32000, (1, 2)),
    Decoder("llama2-13b", 5120, 40, 40, 128, 13824, 32000, (1, 2, 4)),
    Decoder("llama3-1b", 2048, 32, 8, 64, 8192, 128256, (1,)),
    Decoder("llama3-3b", 3072, 24, 8, 128, 8192, 128256, (1,)),
    Decoder("llama3-8b", 4096, 32, 8, 128, 14336, 128256, (1, 2)),
    Decoder("llama3-70b", 8192, 64, 8, 128, 28672, 128256, (2, 4, 8)),
    Decoder("llama3-405b", 16384, 128, 8, 128, 53248, 128256, (8, 16)),
    Decoder("mistral-7b", 4096, 32, 8, 128, 14336, 32000, (1, 2), window=4096),
    Decoder("mistral-24b", 5120, 32, 8, 128, 32768, 131072, (1, 2, 4)),
    Decoder("qwen2.5-0.5b", 896, 14, 2, 64, 4864, 151936, (1,)),
    Decoder("qwen2.5-7b", 3584, 28, 4, 128, 18944, 152064, (1, 2)),
    Decoder("qwen2.5-72b", 8192, 64, 8, 128, 29568, 152064, (2, 4, 8)),
    Decoder("qwen3-4b", 2560, 32, 8, 128, 9728, 151936, (1,)),
    Decoder("qwen3-14b", 5120, 40, 8, 128, 17408, 151936, (1, 2)),
    Decoder("qwen3-32b", 5120, 64, 8, 128, 25600, 151936, (1, 2, 4, 8)),
    Decoder("phi3-mini", 3072, 32, 32, 96, 8192, 32064, (1,), window=2047),
    Decoder("phi4", 5120, 40, 10, 128, 17920, 100352, (1, 2)),
    Decoder("gemma3-4b", 2560, 8, 4, 256, 10240, 262208, (1,), window=1024),
    Decoder("gemma3-12b", 3840, 16, 8, 256, 15360, 262208, (1, 2), window=1024),
    Decoder("gemma3-27b", 5376, 32, 16, 128, 21504, 262208, (1, 2, 4), window=1024),
    Decoder("mixtral-8x7b", 4096, 32, 8, 128, 14336, 32000, (2, 4, 8), experts=8, top_k=2),
    Decoder("llama4-scout", 5120, 40, 8, 128, 8192, 202048, (4, 8), experts=16, top_k=1),
    Decoder("granite3-1b", 1024, 16, 8, 64, 512, 49152, (1,), experts=32, top_k=8),
    Decoder("olmoe", 2048, 16, 16, 128, 1024, 50304, (1,), experts=64, top_k=8),
    Decoder("qwen3-30b", 2048, 32, 4, 128, 768, 151936, (1, 2, 4), experts=128, top_k=8),
    Decoder("qwen3-235b", 4096, 64, 4, 128, 1536, 151936, (4, 8), experts=128, top_k=8),
    Decoder("qwen3-next", 2048, 16, 2, 256, 512, 151936, (2, 4), experts=512, top_k=10),
    Decoder("glm4.5-air", 4096, 96, 8, 128, 1408, 151552, (4, 8), experts=128, top_k=8),
    Decoder("gptoss-20b", 2880, 64, 8, 64, 2880, 201088, (1, 2), 128, experts=32, top_k=4),
    Decoder("gptoss-120b", 2880, 64, 8, 64, 2880, 201088, (2, 4, 8), 128, experts=128, top_k=4),
    Decoder("deepseek-v2-lite", 2048, 16, 16, 192, 1408, 102400, (1, 2), None, 64, 6, 128),
    Decoder("deepseek-v3", 7168, 128, 128, 192, 2048, 129280, (8, 16), None, 256, 8, 128),
)

ENCODERS = (
    Encoder("bert-base", 768, 12, 3072, (64, 128, 384, 512)),
    Encoder("bert-large", 1024, 16, 4096, (128, 384, 512)),
    Encoder("vit-base", 768, 12, 3072, (197, 577)),
    Encoder("vit-huge", 1280, 16, 5120, (257,)),
    Encoder("clip-large", 1024, 16, 4096, (257, 577)),
    Encoder("dinov2-large", 1024, 16, 4096, (257, 1370)),
    Encoder("siglip-400m", 1152, 16, 4304, (256, 729, 1024, 4096)),
    Encoder("qwen2-vl", 1280, 16, 5120, (1024, 2204, 4784, 10764)),
    Encoder("whisper-large", 1280, 20, 5120, (1500,)),
    Encoder("sdxl", 1280, 20, 5120, (1024, 988), text=77),
    Encoder("flux", 3072, 24, 12288, (1536, 4608)),
    Encoder("wan-1.3b", 1536, 12, 8960, (14040, 32760), text=512),
)
