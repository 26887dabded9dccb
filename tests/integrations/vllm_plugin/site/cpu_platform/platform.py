"""vLLM's CPU platform, made to choose backends and to compile as its CUDA platform does."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum, DeviceCapability


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        import cpu_platform.operators  # noqa: F401

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86, vLLM insists on triton-cpu.

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        import cpu_platform.runner  # noqa: F401

        return True

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        from cpu_platform import counting, stand_ins

        counting.start()
        stand_ins.install()
        backend = selected_backend.get_class()
        wanted = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        if reasons := backend.validate_configuration(**wanted):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return f"{backend.__module__}.{backend.__qualname__}"

    @classmethod
    def check_and_update_config(cls, config):
        from vllm.config import CompilationMode  # vLLM loads this module before that one.

        compilation, scheduler = config.compilation_config, config.scheduler_config
        mode, prefixes = compilation.mode, config.cache_config.enable_prefix_caching
        chunks = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        page = config.cache_config.block_size
        super().check_and_update_config(config)
        if config.cache_config.user_specified_block_size:  # For MLA, it would be 16.
            config.cache_config.block_size = page
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunks
        config.cache_config.enable_prefix_caching = prefixes
        if mode == CompilationMode.VLLM_COMPILE:
            compilation.mode, compilation.compile_sizes = mode, []
        compilation.custom_ops = ["none"]
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False
        if hasattr(config.kernel_config, "enable_jit_warmup"):  # Of Triton's kernels, in 0.36.
            config.kernel_config.enable_jit_warmup = False
        if config.parallel_config.world_size == 1:  # One process fewer.
            config.parallel_config.distributed_executor_backend = "uni"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
