"""Offers vLLM the attention back end GLIM. Nothing else happens until `--attention-backend GLIM` chooses it."""

import logging
from enum import Enum
from importlib.metadata import version

VLLM_VERSION = "0.36.0"
NAME = "GLIM"


def register() -> Enum | None:
    """vLLM calls this in each of its processes, perhaps more than once."""
    found = version("vllm")
    if found.partition("+")[0] != VLLM_VERSION:
        # Raising would also stop the servers that never choose this back end.
        logging.getLogger("vllm.glim").warning(
            "glim-vllm is written for vLLM %s, not %s, so there is no attention back end %s",
            VLLM_VERSION,
            found,
            NAME,
        )
        return None

    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, "glim_vllm.attention.GlimBackend")
        # A spawned worker unpickles its configuration before it loads any plugin.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[NAME]
