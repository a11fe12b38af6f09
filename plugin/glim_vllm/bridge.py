"""Calls the functions of bridge.c."""

import ctypes
from ctypes import byref, c_bool, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from glim_vllm.structs import AttendArgs, SelectArgs

ERROR_BYTES = 1024


@cache
def library() -> ctypes.CDLL:
    opened = ctypes.CDLL(str(Path(__file__).with_name("libglim_bridge.so")))
    for function in (opened.bridge_open, opened.bridge_choose_select, opened.bridge_choose_attend):
        function.restype = c_void_p
    opened.bridge_scratch_bytes.restype = c_size_t
    opened.bridge_run.restype = None
    opened.bridge_is_healthy.restype = c_bool
    return opened


def checked(function: Any, *arguments: Any) -> int:
    error = ctypes.create_string_buffer(ERROR_BYTES)
    result = function(*arguments, error)
    if not result:
        raise RuntimeError(f"glim: {error.value.decode()}")
    return result


@cache
def bridge_to(device: torch.device) -> c_void_p:
    # glim describes the first GPU, and launches on the current one.
    if device.type == "cuda" and torch.cuda.get_device_name(device) != torch.cuda.get_device_name(0):
        raise RuntimeError("glim: all the visible GPUs must be of one model")
    return c_void_p(checked(library().bridge_open, c_bool(device.type == "cuda")))


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def run(args: SelectArgs | AttendArgs, device: torch.device) -> None:
    """Queues the operation on PyTorch's current stream, with scratch from PyTorch's allocator."""
    glim, bridge = library(), bridge_to(device)
    choose = glim.bridge_choose_select if isinstance(args, SelectArgs) else glim.bridge_choose_attend
    kernel = c_void_p(checked(choose, bridge, byref(args)))
    n_bytes = glim.bridge_scratch_bytes(bridge, kernel, byref(args))
    scratch = torch.empty(n_bytes, dtype=torch.uint8, device=device)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    glim.bridge_run(bridge, kernel, byref(args), c_void_p(stream), c_void_p(scratch.data_ptr()))
    if not is_capturing(device):
        checked(glim.bridge_is_healthy, bridge)
