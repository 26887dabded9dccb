"""`vllm serve` on a pretrained model, through the `openai` client."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from pathlib import Path

import openai
import pytest
import torch
from engines import take_calls
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, STEPS = 30, 12
FLAGS = """--attention-backend CUSTOM --served-model-name smol --host 127.0.0.1 --dtype float32
--enforce-eager --block-size 16 --max-model-len 512 --max-num-seqs 4 --max-num-batched-tokens 32
--kv-cache-memory-bytes 100000000 --gpu-memory-utilization 0.01 --enable-prefix-caching"""
SYSTEM = (
    "You are a careful assistant in a school library. You answer the pupils' questions in plain "
    "words, you keep each answer short, and you never make anything up."
)
QUESTIONS = ["What is the capital of France?", "Count to ten.", "Why is the sky blue?"]


def chat(question):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]


def metric(url, name):
    with urllib.request.urlopen(f"{url}/metrics") as response:
        (value,) = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", response.read().decode(), re.M)
    return float(value)


@pytest.fixture
def folder():
    return snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


@pytest.fixture
def server(folder, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--port", str(port)]
    variables = {
        "KERNEL_CALLS": str(tmp_path),
        "TORCHDYNAMO_DISABLE": "1",  # vLLM would compile its sampler.
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    }
    log = tmp_path / "log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command + FLAGS.split(),
            env=os.environ | variables,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def eager_texts(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            chat(question), add_generation_prompt=True, return_tensors="pt"
        )
        (tokens,) = model.generate(**prompt, do_sample=False, max_new_tokens=STEPS)
        yield tokenizer.decode(tokens[prompt.input_ids.shape[1] :], skip_special_tokens=True)


async def converse(url):
    """All the chats at once, plain and then streamed, beside one that is given up midway."""

    def ask(question, **options):
        options = {"model": "smol", "temperature": 0, "max_tokens": STEPS} | options
        return client.chat.completions.create(messages=chat(question), **options)

    async def plain(question):
        return (await ask(question)).choices[0].message.content

    async def streamed(question):
        stream = await ask(question, stream=True)
        return "".join([part.choices[0].delta.content or "" async for part in stream])

    async def given_up():
        endless = {"max_tokens": 400, "extra_body": {"ignore_eos": True}}
        async with await ask("Tell a long story.", stream=True, **endless) as stream:
            for _ in range(4):
                await anext(stream)

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        first = await asyncio.gather(*map(plain, QUESTIONS))
        _, *second = await asyncio.gather(given_up(), *map(streamed, QUESTIONS))
    return first, second


def test_chats_equal_eagers(server, folder, tmp_path):
    take_calls(tmp_path)
    plain, streamed = asyncio.run(converse(server))
    expected = list(eager_texts(folder))
    assert plain == streamed == expected
    assert "Paris" in plain[0]

    assert metric(server, "prefix_cache_hits_total") >= 4 * 32
    assert metric(server, "num_requests_running") == 0
    assert metric(server, "generation_tokens_total") < 200  # The cancelled chat stopped.

    assert f"fused layer x{LAYERS}" in (tmp_path / "log").read_text()
    (calls,) = map(Counter, take_calls(tmp_path))
    steps = calls["rms_norm"]
    assert steps >= 2 * STEPS
    layers = steps * LAYERS
    assert calls == {"append_attention": layers, "gemm": 4 * layers + steps, "rms_norm": steps}
