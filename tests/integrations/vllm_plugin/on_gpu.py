"""A process with one engine on the GPU, compiled and with CUDA graphs, as a server's is.

Its argument is a checkpoint's folder. It reads prompts.json there, and writes answers.pickle.
"""

import json
import pickle
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry

from tilewright.integrations.vllm_plugin import register

OPTIONS = {
    "attention_backend": "CUSTOM",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.01,
    "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4]},
}


def main(folder):
    register()
    registry._run_in_subprocess = lambda call: call()  # vLLM would import itself again.
    prompts = [{"prompt_token_ids": x} for x in json.loads((folder / "prompts.json").read_text())]
    greedy = SamplingParams(
        temperature=0, max_tokens=16, logprobs=0, ignore_eos=True, detokenize=False
    )
    answers = LLM(str(folder), **OPTIONS).generate(prompts, greedy, use_tqdm=False)
    (folder / "answers.pickle").write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
