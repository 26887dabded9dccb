"""A copy of a few int32 values that lets the next kernel start some milliseconds too early."""

import triton
import triton.language as tl

PAUSE = "griddepcontrol.launch_dependents;" + "nanosleep.u32 1000000;" * 5 + "mov.b32 $0, $1;"


@triton.jit
def kernel(to, source, count, room: tl.constexpr, pause: tl.constexpr):
    places = tl.arange(0, room)
    values = tl.load(source + places, places < count)
    values = tl.inline_asm_elementwise(pause, "=r,r", [values], tl.int32, False, 1)
    tl.store(to + places, values, places < count)


def late_copy(to, source):
    kernel[(1,)](to, source, to.numel(), max(triton.next_power_of_2(to.numel()), 128), PAUSE)
