"""Two CPU ranks on loopback, each with its shard, and vLLM's collectives between them."""

import checkpoints
import pytest
from checkpoints import errors, prompts
from engines import engine

TENSORS = {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("family", "options", "kernel"),
    [
        ("llama", TENSORS, "append_attention"),  # It has biases, which only one rank may add.
        ("qwen3_moe", TENSORS, "routed_moe"),
        ("qwen3_moe", TENSORS | {"enable_expert_parallel": True}, "moe"),
        ("qwen3", {"pipeline_parallel_size": 2}, "append_attention"),
    ],
    ids=["tensors", "experts' tensors", "experts", "pipeline"],
)
def test_two_ranks_give_the_whole_models_answer(family, options, kernel, tmp_path):
    model = checkpoints.save(family, tmp_path)
    with engine(tmp_path, **options) as running:
        # On this platform, 0.36 hangs at a pipeline's first decode step, with fused layers or not.
        steps = 1 if "pipeline_parallel_size" in options else 4
        answers = running.generate(prompts([3, 70]), steps)
        ranks = running.calls()
    assert errors(model, answers).max() < 2e-4
    assert [kernel in calls for calls in ranks] == [True, True]
