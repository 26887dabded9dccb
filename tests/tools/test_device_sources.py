"""What nvcc compiles to wrong code with no message, and only a GPU would show."""

import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"


def test_no_device_function_counts_bits_with_the_standard_library():
    # From a function's marker to the brace that closes it, at the same indentation.
    function = re.compile(
        r"^( *)[^\n]*(?:TW_(?:HOST_)?DEVICE|__global__)(?:[^\n]*}$|.*?^\1})", re.M | re.S
    )
    counter = re.compile(r"std::(popcount|count[lr]_|bit_(ceil|floor|width)|has_single_bit)")
    users = {
        path.relative_to(SOURCES).as_posix()
        for path in SOURCES.rglob("*.*")
        if any(counter.search(found[0]) for found in function.finditer(path.read_text()))
    }
    assert users == {"core/bits.h"}  # On the host's side of its switch.
