"""Faults to plant in a kernel's PTX. Each is a function from PTX to PTX."""

import re

WAIT = r"mbarrier\.try_wait[^;]*;"
MMA = r"(tcgen05\.mma\S+ \[\S+\], \S+), (%rd\d+)(, \S+), (\w+);"


def skip_wait(index):
    """One of the waits that order tcgen05's work returns at once."""

    def plant(ptx):
        ordering = rf"{WAIT}(?=[^;]*;[^;]*tcgen05\.fence::after)"
        wait = list(re.finditer(ordering, ptx))[index]
        return f"{ptx[: wait.start()]}setp.eq.u32 ended, 0, 0;{ptx[wait.end() :]}"

    return plant


def arrive_early(ptx):
    """Barriers hear of an MMA when it is issued, and not when it has ended."""
    commit = r"tcgen05\.commit\S+shared::cluster\.b64 (\[\S+\]);"
    return re.sub(commit, r"mbarrier.arrive.shared::cta.b64 _, \1;", ptx)


def keep_tensor_memory(ptx):
    return re.sub(r"tcgen05\.dealloc[^;]*;", "", ptx)


def overwrite_sums(ptx):
    """No MMA adds to the one before it."""
    return re.sub(MMA, r"setp.eq.u32 \4, 0, 1; \1, \2\3, \4;", ptx)


def shift_operand(ptx):
    """B's descriptor names the neighbouring 32 bytes."""
    return re.sub(MMA, r"{ .reg .b64 wrong; xor.b64 wrong, \2, 2; \1, wrong\3, \4; }", ptx)


def swap_rows(ptx):
    """Each load of tensor memory mistakes a value for the one eight lanes further on."""
    return re.sub(r"(tcgen05\.ld\S+ \{)(%r\d+), (%r\d+), (%r\d+)", r"\1\4, \3, \2", ptx)


def hide_nothing(ptx):
    """The mask leaves a score of 0, and not -inf."""
    return ptx.replace("0fFF800000", "0f00000000")
