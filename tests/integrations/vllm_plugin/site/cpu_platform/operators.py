"""The compiled operators that vLLM's CPU worker looks up."""

import torch

LIBRARY = torch.library.Library("_C", "FRAGMENT")


def define(schema, function):
    LIBRARY.define(schema)
    LIBRARY.impl(schema.partition("(")[0], function, "CompositeExplicitAutograd")


def find_slots(starts, positions, table, slots, page):
    count = int(starts[-1])
    requests, places = torch.repeat_interleave(starts.diff().long()), positions[:count]
    slots[:count] = table[requests, places // page].long() * page + places % page
    slots[count:] = -1


def never_called(*arguments):
    raise NotImplementedError


define("init_cpu_memory_env(int[] nodes) -> ()", lambda nodes: None)
define(
    "compute_slot_mapping_kernel_impl(Tensor s, Tensor p, Tensor t, Tensor(a!) o, int b) -> ()",
    find_slots,
)
for activation in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast"):
    define(f"{activation}(Tensor(a!) out, Tensor x) -> ()", never_called)
