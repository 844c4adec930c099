"""What instructions this machine's processor has."""

import functools


@functools.cache
def features() -> str:
    """List the features that the CPU kernels are compiled for, as LLVM names them: "+avx2,-avx512f" and so on."""
    from llvmlite import binding  # these two are slow to load, and a GPU needs neither
    from numba import config

    return binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES


def has_bfloat16() -> bool:
    """Whether it has the instruction of AVX-512 that multiplies pairs of bfloat16 values."""
    return "+avx512bf16" in features()


def is_faster_in_bfloat16() -> bool:
    """Whether that instruction pays. It doubles float32's rate on AMD's cores, and halves it on Intel's recent ones."""
    return has_bfloat16() and "+sse4a" in features()  # which only AMD has
