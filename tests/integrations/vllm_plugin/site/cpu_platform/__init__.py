"""A platform that runs vLLM's CUDA wheel on the CPU, with none of its compiled code."""


def name():
    return "cpu_platform.platform.Platform"
