"""Calls finish on the SMs that another stream's kernel leaves free."""

import pytest
import torch
from harness import each_operator

from tilewright.testing import Operands, Spec, dense_problem, gemm_problem, paged_problem

# Each CTA takes nearly all of an SM's shared memory, until it is told to stop or ten seconds pass.
HOLDER = r"""
extern "C" __global__ void hold(volatile int* stop, volatile int* holding) {
  holding[blockIdx.x] = 1;
  __threadfence_system();
  for (int naps = 0; naps < 20000 && *stop == 0; ++naps) __nanosleep(500000);
  holding[blockIdx.x] = 2;
}
"""

PROBLEMS = {
    "decode gemm": lambda device: gemm_problem(1, 4096, 4096, Operands(device=device)),
    "gemm": lambda device: gemm_problem(320, 1024, 4096, Operands(device=device)),
    "attention": lambda device: dense_problem(2, 1024, 1024, Spec(device=device)),
    "decode": lambda device: paged_problem([1] * 4, [4096] * 4, Spec(device=device)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PROBLEMS)
def test_a_quarter_of_the_sms_is_enough(kind):
    cupy = pytest.importorskip("cupy")
    card = torch.cuda.get_device_properties()
    held, shared = card.multi_processor_count * 3 // 4, card.shared_memory_per_block_optin
    hold = cupy.RawKernel(HOLDER, "hold")
    hold.max_dynamic_shared_size_bytes = shared
    flags = torch.zeros(1 + held, dtype=torch.int32).pin_memory()
    stop, holding = flags[:1], flags[1:]
    other, own = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    problem = PROBLEMS[kind]("cuda")

    def check(name):
        torch.cuda.synchronize()
        with torch.cuda.stream(own):
            problem.run(backend=name)  # Loading a kernel, or new memory, waits for the whole GPU.
            own.synchronize()
            flags.zero_()
            addresses = tuple(cupy.uint64(x.data_ptr()) for x in (stop, holding))
            hold((held,), (1,), addresses, shared_mem=shared, stream=other)
            while not holding.all():
                pass
            problem.run(backend=name)
            own.synchronize()
        waited = bool((holding == 2).any())
        stop.fill_(1)
        other.synchronize()
        return "it waited for the other kernel" if waited else None

    each_operator(problem.operators(), problem, check)
