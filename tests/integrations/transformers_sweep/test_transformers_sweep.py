"""Every type of model that uses transformers' attention or experts interface, against `eager`.

    ./run test transformers_sweep -k "llama4 or gpt_oss"

A case counts if `eager` can run it. Ours must then match, or raise the adapter's own error.
"""

import contextlib
import functools
import inspect
import re
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
from every_model import WAYS, build, model_class, model_types, possible_inputs
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface
from transformers.integrations.moe import ExpertsInterface

import tilewright as tw
from tilewright.integrations._arguments import UnsupportedError
from tilewright.integrations.transformers import register

pytestmark = pytest.mark.slow

TOLERANCE = 5e-4
TEXTS = (4, 4, 4, 4)  # Each fits in a window and fills a chunk, so a plain mask can part them.
# The least number of types that must match in each case.
LEAST = {
    "plain": 320,
    "left-padded": 235,
    "right-padded": 235,
    "cached": 185,
    "packed": 180,
    "packed with a cache": 175,
    "packed by bounds": 175,
}
# Their results take in the states at padding, which each implementation fills in its own way.
READS_PADDING = ("diffusion_gemma", "kolibri1_1", "videoprism_text_model")
KERNELS = {
    AttentionInterface: ("attention", "varlen_attention", "sparse_attention"),
    ExpertsInterface: ("moe", "grouped_gemm"),
}


@contextlib.contextmanager
def spies():
    """Counts the layers that ask each interface for a function, and the calls of our kernels."""
    counts = Counter()

    def spy(owner, name, key):
        call = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[key] += 1
            return call(*args, **kwargs)

        return mock.patch.object(owner, name, counted)

    with contextlib.ExitStack() as stack:
        for interface, names in KERNELS.items():
            stack.enter_context(spy(interface, "get_interface", interface))
            for name in names:
                stack.enter_context(spy(tw, name, name))
        yield counts


def states(output, kept=None):
    """A model's result as one vector, with only the `kept` tokens of what is [B,S,...]."""
    if isinstance(output, dict):
        output = [
            output[name] for name in output if not re.search("cache|past_key|attentions", name)
        ]
    tensors = [x for x in tree_leaves(output) if torch.is_tensor(x) and x.is_floating_point()]
    if kept is not None:
        tensors = [x[kept] for x in tensors if x.dim() > 2 and x.shape[:2] == kept.shape] or tensors
        tensors = tensors[:1]
    return torch.cat([x.flatten() for x in tensors])


def padded(inputs, side, model):
    mask = torch.ones_like(inputs["input_ids"])
    mask[1, slice(0, 6) if side == "left" else slice(11, None)] = 0
    output = model(**inputs, attention_mask=mask)
    if "decoder_input_ids" in inputs:
        return states(output, torch.ones_like(inputs["decoder_input_ids"], dtype=torch.bool))
    return states(output, mask.bool())


def cached(inputs, model):
    """A left-padded prefill, a run of tokens after it, and a step of decoding."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    tokens = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    ids = inputs[tokens]
    mask = torch.ones_like(ids)
    mask[1, :2] = tokens != "input_ids"
    past, results, length = None, [], ids.shape[1]
    for begin, end in ((0, length - 3), (length - 3, length - 1), (length - 1, length)):
        step = {tokens: ids[:, begin:end], name: past, "use_cache": True}
        if tokens == "input_ids":
            step["attention_mask"] = mask[:, :end]
        output = model(**inputs | step)
        past = output[name]
        results.append(states(output, mask[:, begin:end].bool()))
    return torch.cat(results)


def packed(inputs, model, padding=0, bounded=False, **options):
    ids = inputs["input_ids"][:1]
    positions = torch.cat([torch.arange(length) for length in TEXTS])[None]
    ids, positions, mask = (
        torch.nn.functional.pad(x, (0, padding)) for x in (ids, positions, torch.ones_like(ids))
    )
    if padding:
        options["attention_mask"] = mask
    if bounded:
        bounds = torch.tensor([0, *TEXTS]).cumsum(0).int()
        options.update(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
        options.update(max_length_q=max(TEXTS), max_length_k=max(TEXTS))
    return states(model(input_ids=ids, position_ids=positions, **options), mask.bool())


def alone(inputs, model, masked=False):
    results = []
    for ids in inputs["input_ids"][:1].split(TEXTS, dim=1):
        positions, ones = torch.arange(ids.shape[1])[None], torch.ones_like(ids)
        output = model(
            input_ids=ids, position_ids=positions, attention_mask=ones if masked else None
        )
        results.append(states(output, ones.bool()))
    return torch.cat(results)


def error(found, wanted):
    if found.shape != wanted.shape or not found.isfinite().equal(wanted.isfinite()):
        return torch.inf
    found, wanted = (x[wanted.isfinite()].double() for x in (found, wanted))
    return float((found - wanted).norm() / wanted.norm())


def attempt(case, model):
    """`eager`'s result, or None if it has none."""
    try:
        torch.manual_seed(0)
        result = case(model)
    except Exception:
        return None
    return result if result.isfinite().any() and result.any() else None


def packed_cases(model, inputs, eager):
    """Texts must come out as if alone, wherever attention is all that could join them."""
    apart = attempt(functools.partial(alone, inputs), model)
    if apart is None:
        return {}
    text = torch.arange(len(TEXTS)).repeat_interleave(torch.tensor(TEXTS))
    same = text[:, None] == text

    masks = (torch.where(seen, 0.0, -1e30)[None, None] for seen in (same.tril(), same))
    masked = [attempt(functools.partial(packed, inputs, attention_mask=x), model) for x in masks]
    parted = [eager, *(found for found in masked if found is not None)]
    uncached = functools.partial(packed, inputs, use_cache=False)
    if min(error(found, apart) for found in parted) >= TOLERANCE:
        # A convolution, say, joins them too, or the model takes no mask that could show it.
        return {"packed": (uncached, [apart, *parted])}
    # It has a mask, and some models are causal only when they have one.
    bounded = functools.partial(packed, inputs, padding=2, bounded=True)
    cases = {
        "packed": (uncached, [apart]),
        "packed with a cache": (functools.partial(packed, inputs), [apart]),
        "packed by bounds": (bounded, [alone(inputs, model, masked=True)]),
    }
    return {name: pair for name, pair in cases.items() if attempt(pair[0], model) is not None}


def cases_of(model):
    """For each case that `eager` can run: how to run it, and the right results, best first."""
    problem = None
    for inputs in possible_inputs(model):
        try:
            torch.manual_seed(0)
            plain = states(model(**inputs))
            break
        except Exception as raised:
            problem = problem or raised
    else:
        raise problem or LookupError("its inputs are unknown")
    cases = {}
    if "input_ids" in inputs and model.config.model_type not in READS_PADDING:
        for side in ("left", "right"):
            cases[f"{side}-padded"] = functools.partial(padded, inputs, side)
    if inputs.keys() & {"input_ids", "decoder_input_ids"}:
        cases["cached"] = functools.partial(cached, inputs)
    if inputs.keys() == {"input_ids"}:
        cases["packed"] = functools.partial(packed, inputs, use_cache=False)
    found = {name: (case, [attempt(case, model)]) for name, case in cases.items()}
    found = {name: pair for name, pair in found.items() if pair[1][0] is not None}

    if "packed" in found:
        found |= packed_cases(model, inputs, found["packed"][1][0])
    return {"plain": (lambda model: states(model(**inputs)), [plain])} | found


def run_ours(model, case, right):
    torch.manual_seed(0)
    with spies() as counts:
        try:
            found = case(model)
        except UnsupportedError as refusal:
            return f"refused: {refusal}"
        except Exception as raised:
            return f"FAILED: {raised!r}"
    for interface, names in KERNELS.items():
        calls = sum(counts[name] for name in names)
        if calls < counts[interface]:
            return f"FAILED: {counts[interface]} layers made {calls} calls of {names}"
    attends = counts[AttentionInterface] or counts["sparse_attention"]
    if not attends and getattr(case, "func", None) is packed:
        return "its attention is its own"
    off = [error(found, wanted) for wanted in right]
    if not off[0] <= TOLERANCE:
        return "matched another" if min(off) <= TOLERANCE else f"FAILED: off by {off[0]:.2g}"
    return "matched" if counts.total() else "matched without us"


@functools.cache
def outcomes(model_type):
    """What became of each case, or why there are none."""
    register()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if model_class(model_type) is None:
            return "it has no model of its own"
        problems = []
        for way in WAYS:
            try:
                model = build(model_type, way)
                cases = cases_of(model)
                break
            except (ImportError, MemoryError) as raised:  # No other way would help.
                if not problems:
                    return f"cannot be built: {raised!r:.200}"
            except Exception as raised:
                problems.append(f"{raised!r:.200}")
        else:
            return f"cannot be built and run: {problems[0]}"
        model.set_attn_implementation("tilewright")
        model.set_experts_implementation("tilewright")
        return {name: run_ours(model, *case) for name, case in cases.items()}


@pytest.mark.parametrize("model_type", model_types())
def test_a_model_matches_or_is_refused(model_type):
    found = outcomes(model_type)
    if isinstance(found, str):
        pytest.skip(found)
    assert not {name: outcome for name, outcome in found.items() if outcome.startswith("FAILED")}


def test_enough_types_matched():
    built = [found for found in map(outcomes, model_types()) if isinstance(found, dict)]
    matched = Counter(name for found in built for name in found if found[name] == "matched")
    assert not {name: matched[name] for name in LEAST if matched[name] < LEAST[name]}, matched
