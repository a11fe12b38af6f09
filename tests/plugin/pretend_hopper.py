"""Import this before vLLM's layers: it makes vLLM take this machine for one with a Hopper GPU.

The selector, the layers, the builders and the allocator are then those of CUDA, with tensors on the CPU. Triton's
interpreter runs the kernels that write the caches.
"""

import ctypes
import functools
import os
import shutil
from pathlib import Path

os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}

import torch  # noqa: E402
import vllm.platforms  # noqa: E402
from triton.runtime import interpreter  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402

# vLLM's extension loads only beside a driver, and the toolkit has an empty one.
ctypes.CDLL(str(Path(shutil.which("nvcc")).resolve().parents[1] / "lib64/stubs/libcuda.so"))
from vllm.platforms.cuda import CudaPlatformBase  # noqa: E402


class PretendHopper(CudaPlatformBase):
    capability = DeviceCapability(9, 0)
    dispatch_key = "CPU"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return cls.capability

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def is_arch_support_pdl(cls):
        return False


vllm.platforms.current_platform = PretendHopper()

FLOATS = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
}


def convert_float(values, source, target, rounding):
    """The interpreter's own conversion loses the carry when a value rounds up to a power of two."""
    given = torch.frombuffer(bytearray(values.tobytes()), dtype=FLOATS[source.name])
    bits = given.to(FLOATS[target.name]).view(torch.uint8).numpy()
    return bits.view(f"uint{target.primitive_bitwidth}").reshape(values.shape)


interpreter._convert_float = convert_float
patch_once = functools.cache(interpreter._patch_lang)


def call_helper(helper, *args, **options):
    """The interpreter patches Triton anew at each call of a helper, which is most of its time."""
    patch_once(helper.fn)
    return helper.rewrite()(*args, **options)


interpreter.InterpretedFunction.__call__ = call_helper
