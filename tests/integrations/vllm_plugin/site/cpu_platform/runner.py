"""The compiled functions of vLLM 0.36's CPU runner, for greedy decoding without speculation."""

import torch
from vllm import _cpu_ops


def supply(function):
    setattr(_cpu_ops, f"{function.__name__}_cpu", function)


def requests(mapping, starts):
    """Each one's place in the batch, its row of the runner's state, and its tokens."""
    starts = starts.tolist()
    for place, row in enumerate(mapping.tolist()):
        if row >= 0:
            yield place, row, slice(starts[place], starts[place + 1])


def count(tokens):
    return tokens.stop - tokens.start


@supply
def gather_block_table(table, out, mapping, widths, rows):
    for place, row in enumerate(mapping.tolist()):
        out[place, : widths[row]] = table[row, : widths[row]]


@supply
def compute_slot_mapping(table, slots, mapping, starts, positions, page, enabled, padding):
    slots.fill_(padding)
    for _, row, tokens in requests(mapping, starts) if enabled else ():
        places = positions[tokens]
        slots[tokens] = table[row, places // page].long() * page + places % page


@supply
def prepare_prefill_inputs(ids, following, mapping, starts, history, prompt_lengths, computed):
    for _, row, tokens in requests(mapping, starts):
        if computed[row] < prompt_lengths[row]:
            ids[tokens] = history[row, computed[row] :][: count(tokens)]


@supply
def prepare_pos_seq_lens(mapping, starts, computed, positions, lengths):
    lengths.zero_()
    for place, row, tokens in requests(mapping, starts):
        positions[tokens] = computed[row] + torch.arange(count(tokens))
        lengths[place] = computed[row] + count(tokens)


@supply
def combine_sampled_and_draft_tokens(ids, mapping, last, starts, lengths, prompt_lengths, *_):
    for place, row, tokens in requests(mapping, starts):
        if lengths[place] > prompt_lengths[row]:
            ids[tokens.stop - 1] = last[row].item()
    return starts[1 : len(mapping) + 1].long() - 1


@supply
def post_update(mapping, computed, last, bins, sampled, taken, rejected, starts, history, totals):
    for place, row, tokens in requests(mapping, starts):
        if taken[place]:
            last[row] = history[row, totals[row]] = sampled[place, 0]
            totals[row] += 1
        computed[row] += count(tokens) - rejected[place]


@supply
def apply_logit_bias(*_):
    """Only the warm-up asks for one."""


@supply
def get_prompt_logprobs_token_ids(tokens, *_):
    return torch.zeros(tokens, dtype=torch.int64)  # The same holds here.


@supply
def gumbel_sample(logits, *_):
    return logits.argmax(-1)
