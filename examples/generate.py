"""Generates text from a pretrained model, on tilewright's kernels.

    python examples/generate.py "Why is the sky blue?" "Name three rivers." --check

Needs transformers. Several prompts make one left-padded batch.
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilewright.integrations.transformers import accelerate


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Generates text on tilewright's kernels.")
    parser.add_argument("prompts", nargs="*", default=["Why is the sky blue?"])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument(
        "--check",
        action="store_true",
        help="fail unless the model's own code gives the same tokens",
    )
    arguments = parser.parse_args()
    if arguments.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    if arguments.check and arguments.dtype != "float32":
        parser.error("--check needs float32, as rounding to 16 bits can change a close choice")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=arguments.dtype, attn_implementation="eager"
        ).to(arguments.device)
    except OSError as error:
        sys.exit(f"cannot load {arguments.model}: {error}")

    texts = arguments.prompts
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(
        texts, padding=True, add_special_tokens=not tokenizer.chat_template, return_tensors="pt"
    ).to(arguments.device)

    def generate() -> torch.Tensor:
        tokens = model.generate(**inputs, max_new_tokens=arguments.max_new_tokens, do_sample=False)
        return tokens[:, inputs.input_ids.shape[1] :]

    wanted = generate() if arguments.check else None
    accelerate(model)
    tokens = generate()
    for prompt, answer in zip(arguments.prompts, tokens, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    if wanted is not None:
        if not torch.equal(tokens, wanted):
            sys.exit("Eager attention gives other tokens.")
        print(f"Eager attention gives the same {tokens.numel()} tokens.")


if __name__ == "__main__":
    main()
