"""Real vLLM engines on the CPU, and what they log and call."""

import contextlib
import gc
import logging
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from cpu_platform import counting, stand_ins
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

OPTIONS = {
    "attention_backend": "CUSTOM",
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "block_size": 16,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,  # Shorter than the prompts, so that steps mix the two phases.
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.01,
}
STEPS = 6


def take_calls(folder):
    """For each process, the names of our kernels in the order of its calls since the last look."""
    found = []
    for path in sorted(Path(folder).glob("*.calls")):
        found.append(path.read_text().split())
        path.unlink()
    return found


@dataclass
class Engine:
    llm: LLM
    folder: Path
    log: list[str]

    def generate(self, prompts, steps=STEPS, **more):
        take_calls(self.folder)
        greedy = SamplingParams(
            temperature=0, max_tokens=steps, logprobs=0, ignore_eos=True, detokenize=False
        )
        prompts = [{"prompt_token_ids": tokens} for tokens in prompts]
        return self.llm.generate(prompts, greedy, use_tqdm=False, **more)

    def calls(self):
        return take_calls(self.folder)

    def kernels(self):
        return Counter(name for process in self.calls() for name in process)


@contextlib.contextmanager
def engine(folder, **options):
    gc.collect()  # Or a forked rank might collect the last engine, and end its own groups with it.
    stand_ins.install()  # A model builds some layers before it asks for attention.
    counting.start()  # DeepSeek V4 never asks.
    log, logger = [], logging.getLogger("vllm.tilewright")

    def note(record):  # A filter, as vLLM removes handlers when it sets up its logging.
        log.append(record.getMessage())
        return True

    logger.addFilter(note)
    with contextlib.ExitStack() as stack:
        stack.callback(logger.removeFilter, note)
        # vLLM collects ten times as it starts and stops, which is most of a tiny engine's time.
        stack.enter_context(mock.patch.object(gc, "collect", lambda *_: 0))
        stack.callback(cleanup_dist_env_and_memory)
        variables = {"KERNEL_CALLS": str(folder), "VLLM_CACHE_ROOT": str(folder / "cache")}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        # vLLM would import itself again, to read a model's class.
        stack.enter_context(mock.patch.object(registry, "_run_in_subprocess", lambda call: call()))
        # It would also compile its sampler.
        eager = (OPTIONS | options)["enforce_eager"]
        stack.enter_context(torch.compiler.set_stance("force_eager" if eager else "default"))
        llm = LLM(str(folder), **(OPTIONS | options))
        stack.callback(llm.llm_engine.engine_core.shutdown)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield Engine(llm, folder, log)
