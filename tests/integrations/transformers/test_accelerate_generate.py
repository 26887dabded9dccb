"""`generate` on accelerated models. All but the capture itself also runs on the CPU."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerated import CACHE, KNOWN, assert_near, over, shared_twins, twins, work
from tiny_models import prompts
from torch.nn.functional import pad
from transformers import DynamicCache, StaticCache
from transformers.generation import BaseStreamer

from tilewright.integrations.transformers._accelerate import _generate, _graphs, _replay

PLAIN, PADDED = ("1" * 8,), ("1" * 8, "00011011")
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The length of each run of steps. They are short here, so that a call has several."""
    lengths, begin = [], _replay.Run.__init__

    def watched(run, *args):
        begin(run, *args)
        lengths.append(run.length)

    monkeypatch.setattr(_generate, "RUN_LENGTH", 6)
    monkeypatch.setattr(_replay.Run, "__init__", watched)
    return lengths


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Has an item for each replay of a graph. On the CPU, the step stands in for its graph."""
    seen, capture = [], _graphs.capture

    def watched(step, device):
        if device.type == "cuda":
            replay = capture(step, device)
            return lambda: seen.append(replay())
        weak = weakref.WeakMethod(step)  # A graph does not hold its step.
        return lambda: seen.append(weak()())

    monkeypatch.setattr(_graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(_graphs, "capture", watched)
    return seen


def assert_same_cache(found, wanted):
    assert type(found) is type(wanted)
    assert found.get_seq_length() == wanted.get_seq_length()
    for ours, theirs in zip(found.layers, wanted.layers, strict=True):
        assert_near(ours.keys, theirs.keys)
        assert_near(ours.values, theirs.values)


@pytest.mark.parametrize("rows", [PLAIN, PADDED], ids=["plain", "padded"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", KNOWN)
def test_greedy_tokens_are_eagers(device, family, cache, rows, runs, replays):
    model, eager = shared_twins(family, device)
    inputs = {**prompts(device, *rows), "max_new_tokens": 15, **WITH_LOGITS}
    earlier = set(_generate._GENERATIONS)  # A traceback keeps a call that failed.
    found, wanted = model.generate(**inputs, cache_implementation=cache), eager.generate(**inputs)
    assert found.sequences.equal(wanted.sequences)
    assert_near(found.logits, wanted.logits)
    assert runs == [6, 6, 2]
    assert len(replays) == 10
    assert _generate._GENERATIONS.keys() <= earlier


class Collector(BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def test_sampling_processors_streamers_and_stopping_are_as_before(device, runs):
    inputs, results = prompts(device, *PLAIN), []
    for model in shared_twins("qwen2", device):
        torch.manual_seed(1)
        streamer = Collector()
        tokens = model.generate(
            **inputs,
            max_new_tokens=10**9,
            do_sample=True,
            top_p=0.9,
            repetition_penalty=1.3,
            guidance_scale=1.5,  # It calls the model too, over a cache of its own.
            streamer=streamer,
            stopping_criteria=[lambda ids, _: torch.full_like(ids[:, 0], ids.shape[1] > 18).bool()],
        )
        results.append((tokens.tolist(), streamer.seen, torch.rand(1, device=device).item()))
    assert results[0] == results[1]
    assert runs == [6, 6]


def test_the_returned_cache_is_the_callers(device):
    model, eager = shared_twins("gemma2", device)
    inputs = prompts(device, *PLAIN)
    found, wanted = (
        each.generate(**inputs, max_new_tokens=12, **WITH_LOGITS) for each in (model, eager)
    )
    model.generate(**prompts(device, *PLAIN), max_new_tokens=12)
    assert_same_cache(found[CACHE], wanted[CACHE])

    ids = torch.cat([found.sequences, inputs["input_ids"]], dim=1)
    more = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 8}
    tokens = model.generate(ids, **more, **over(found[CACHE]))
    assert tokens.equal(eager.generate(ids, **more, **over(wanted[CACHE])))
    assert_same_cache(found[CACHE], wanted[CACHE])


@pytest.mark.parametrize(
    ("options", "replayed"),
    [
        ({"num_beams": 2}, False),
        ({"num_beams": 2, "cache_implementation": "static"}, False),
        ({"use_cache": False}, False),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, False),
        ({"cache_implementation": "static", "prefill_chunk_size": 3}, True),
        ({"cache_implementation": "static"}, True),
        ({"prefill_chunk_size": 3}, True),
    ],
    ids=str,
)
def test_other_ways_to_generate(device, options, replayed, runs):
    model, eager = shared_twins("gpt_oss", device)
    inputs = {**prompts(device, *PADDED), "max_new_tokens": 6, **options}
    found, wanted = model.generate(**inputs), eager.generate(**inputs, disable_compile=True)
    if "output_hidden_states" in options:
        assert_near(found.hidden_states[1:], wanted.hidden_states[1:])
    assert getattr(found, "sequences", found).equal(getattr(wanted, "sequences", wanted))
    assert bool(runs) == replayed
    assert not hasattr(model, "_compiled_call")


def test_an_assistant(device):
    (model, eager), (assistant, _) = twins("qwen3", device), twins("llama", device)
    inputs = {**prompts(device, *PLAIN), "max_new_tokens": 8}
    assert model.generate(**inputs, assistant_model=assistant).equal(eager.generate(**inputs))


@pytest.mark.parametrize("rows", [PLAIN, PADDED], ids=["plain", "padded"])
def test_the_callers_static_cache_goes_on_from_call_to_call(device, rows, replays):
    model, eager = shared_twins("qwen2", device)
    inputs, cache = prompts(device, *rows), StaticCache(model.config, 32)
    for _ in range(2):
        found = model.generate(**inputs, max_new_tokens=7, **over(cache))
        assert found.equal(eager.generate(**inputs, max_new_tokens=7))
        assert cache.get_seq_length() == found.shape[1] - 1
        ids = torch.cat([found, found[:, -2:]], dim=1)
        mask = pad(inputs["attention_mask"], (0, 9), value=1)
        inputs = {"input_ids": ids, "attention_mask": mask}
    assert len(replays) == 2 * 5


def test_a_mask_of_ones_is_dropped_over_a_static_cache(device):
    model, _ = shared_twins("qwen2", device)
    with work() as seen:
        model.generate(**prompts(device, *PLAIN), max_new_tokens=2, cache_implementation="static")
    assert seen.calls["append_attention"] == 2 * 2
    assert "torch.searchsorted" not in seen.order


@pytest.mark.parametrize("beams", [1, 2])
def test_a_static_cache_that_fills_up_is_an_error(device, beams):
    model, _ = shared_twins("llama", device)
    inputs = {**prompts(device, *PLAIN), **over(StaticCache(model.config, 13))}
    with pytest.raises(ValueError, match="room for 13 tokens and holds 13"):
        model.generate(**inputs, max_new_tokens=9, num_beams=beams)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("change", ["hook", "weight", "cache"])
def test_a_change_in_the_middle_takes_effect(device, change, static):
    inputs, results = {**prompts(device, *PLAIN), "disable_compile": True}, []
    for model in twins("mistral", device):
        cache = StaticCache(model.config, 20) if static else DynamicCache(config=model.config)

        def meddle(ids, scores, mlp=model.model.layers[0].mlp, cache=cache):
            if ids.shape[1] == 11 and change == "hook":
                mlp.register_forward_hook(lambda module, args, out: -out)
            elif ids.shape[1] == 11 and change == "weight":
                mlp.down_proj.weight = torch.nn.Parameter(-mlp.down_proj.weight)
            elif ids.shape[1] == 11:
                cache.layers[0].values = -cache.layers[0].values
            return scores

        options = {"logits_processor": [meddle], **WITH_LOGITS, **over(cache)}
        results.append(model.generate(**inputs, max_new_tokens=9, **options).logits)
    assert_near(*results)


@pytest.mark.parametrize(
    ("error", "goes_on"),
    [
        (torch.OutOfMemoryError("out of memory"), True),
        (RuntimeError("operation failed due to a previous error during capture"), True),
        (RuntimeError("an illegal memory access was encountered"), False),
    ],
    ids=["memory", "spoiled", "fault"],
)
def test_a_failed_capture_hides_no_fault(device, monkeypatch, error, goes_on):
    def fail(step, device):
        raise copy.copy(error)  # Its traceback must not outlive the test.

    monkeypatch.setattr(_graphs, "capture", fail)
    model, eager = shared_twins("llama", device)
    inputs = {**prompts(device, *PLAIN), "max_new_tokens": 8}
    if goes_on:
        with pytest.warns(UserWarning, match="without a CUDA graph"):
            assert model.generate(**inputs).equal(eager.generate(**inputs))
    else:
        with pytest.raises(RuntimeError, match="illegal memory access"):
            model.generate(**inputs)


def test_threads_share_nothing(device):
    model, eager = shared_twins("qwen3", device)
    batches = [prompts(device, *rows) for rows in (PLAIN, PADDED) * 2]
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda x: model.generate(**x, max_new_tokens=12), batches))
    for tokens, inputs in zip(found, batches, strict=True):
        assert tokens.equal(eager.generate(**inputs, max_new_tokens=12))


def test_a_call_keeps_nothing_and_a_model_is_freed_at_once(device):
    model, _ = twins("llama", device)
    inputs = prompts(device, *PLAIN)
    with torch.inference_mode():
        first = model.generate(**inputs, max_new_tokens=8)
    gc.disable()
    try:
        output = model.generate(**inputs, max_new_tokens=8, return_dict_in_generate=True)
        assert output.sequences.equal(first)
        watched = [weakref.ref(x) for x in (output[CACHE], model, model.model.layers[0])]
        del output, model
        assert [each() for each in watched] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.gpu
def test_graphs_share_their_memory(replays):
    device = torch.device("cuda")
    model, _ = twins("llama", device)
    inputs, reserved = prompts(device, *PLAIN), []
    model.bfloat16()
    for _ in range(6):
        model.generate(**inputs, max_new_tokens=8)
        reserved.append(torch.cuda.memory_reserved())
    assert len(replays) == 6 * 5
    assert reserved[-1] <= reserved[1]


@pytest.mark.gpu
def test_a_steps_error_ends_its_capture():
    count = torch.zeros((), device="cuda")

    def step(fails):
        count.add_(1)
        if fails:
            raise ValueError("the step's own")

    with pytest.raises(ValueError, match="the step's own"):
        _graphs.capture(lambda: step(True), count.device)
    _graphs.capture(lambda: step(False), count.device)()
    assert count.item() == 1
