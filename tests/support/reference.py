"""Runs a checkpoint in transformers, on any device. Importing this needs torch.

Two things are patched to what production engines do: the latent norms take the config's epsilon, and
rotary pairs follow `rope_interleave` and `indexer_rope_interleave`, which transformers does not read.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from transformers import Glm5NextTextConfig, Glm5NextTextModel, GlmMoeDsaConfig, GlmMoeDsaModel
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

from .model_configs import text_config
from .random_model import Normal

torch.backends.cudnn.enabled = False  # its convolutions would compute fp32 in TF32

BLOCK, E4M3_MAX = 128, 448.0
TORCH_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "BF16": torch.bfloat16, "F32": torch.float32}
MODULE_NAMES = {
    r"^model\.(language_model\.)?": "",
    r"hc_(attn|ffn)_": r"\1_hc.",
    r"(f_[ab]_proj|dt_bias|A_log)": r"forget_gate.\1",
}


def sample_on(device: str) -> Callable[[Normal], memoryview]:
    """A sampler for write_random_model() that is quick enough for real widths."""

    def sample(t: Normal) -> memoryview:
        generator = torch.Generator(device).manual_seed(zlib.crc32(t.name.encode()))
        noise = torch.randn(t.shape, generator=generator, device=device).clamp_(-2.9, 2.9)
        values = (noise * t.deviation + t.mean).to(TORCH_DTYPES[t.dtype])
        return values.flatten().view(torch.uint8).cpu().numpy().data

    return sample


def _read_parameters(folder: Path, device: str) -> tuple[dict[str, Tensor], set[str]]:
    """Everything in fp32, in transformers' layout, and the names of what was stored in FP8."""
    stored = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file, device).items()}
    parameters, fp8 = {}, set()
    for stored_name in [name for name in stored if not name.endswith("_scale_inv")]:
        name, x = stored_name, stored.pop(stored_name).float()
        for pattern, replacement in MODULE_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if (scales := stored.get(stored_name + "_scale_inv")) is not None:
            x *= scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: x.shape[0], : x.shape[1]]
            fp8.add(name)
        parameters[name] = x

    def prefixes(suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in parameters if name.endswith(suffix)]

    for p in prefixes("q_conv1d.weight"):
        parameters[p + "conv1d.weight"] = torch.cat([parameters.pop(f"{p}{x}_conv1d.weight") for x in "qkv"])
    for p in prefixes("gate.e_score_correction_bias"):
        experts = range(len(parameters[p + "gate.weight"]))
        gate, up, down = (
            torch.stack([parameters.pop(f"{p}experts.{e}.{x}_proj.weight") for e in experts])
            for x in ("gate", "up", "down")
        )
        merged = {p + "experts.gate_up_proj": torch.cat([gate, up], 1), p + "experts.down_proj": down}
        parameters |= merged
        if p + "experts.0.down_proj.weight" in fp8:
            fp8 |= merged.keys()
    return parameters, fp8 & parameters.keys()


def round_to_fp8(x: Tensor) -> Tensor:
    """To E4M3 and back, with a scale of amax / 448 for each 128 columns of a row."""
    blocks = F.pad(x.float(), (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-20) / E4M3_MAX
    codes = (blocks / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return (codes.float() * scales).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


class _RoundingInputs(TorchFunctionMode):
    """Rounds the input of every product with one of these weights, or with a slice of one."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.storages = {weight.untyped_storage().data_ptr() for weight in weights}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and args[1].untyped_storage().data_ptr() in self.storages:
            args = (round_to_fp8(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


class Reference:
    def __init__(self, folder: Path, device: str = "cpu") -> None:
        config = json.loads((folder / "config.json").read_text())
        self.device, self.is_flash = device, "text_config" in config
        self.fields = {key: x for key, x in text_config(config).items() if key != "quantization_config"}
        self.parameters, self.fp8 = _read_parameters(folder, device)
        self.head = self.parameters.pop("lm_head.weight", self.parameters["embed_tokens.weight"])

    def _model(self, dtype: torch.dtype) -> Any:
        """What from_pretrained() builds, which could not put it straight on a GPU without `accelerate`."""
        config_type: Any = Glm5NextTextConfig if self.is_flash else GlmMoeDsaConfig
        model_type: Any = Glm5NextTextModel if self.is_flash else GlmMoeDsaModel
        config = config_type(**self.fields, attn_implementation="sdpa", experts_implementation="eager")
        with torch.device("meta"):
            model = model_type(config)
        kept = "|".join(model._keep_in_fp32_modules_strict)
        model.load_state_dict(
            {name: x if re.search(kept, name) else x.to(dtype) for name, x in self.parameters.items()},
            assign=True,
        )
        if not self.is_flash:
            model.rotary_emb = type(model.rotary_emb)(config).to(self.device)
        for name, module in model.named_modules():
            if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
                module.variance_epsilon = config.rms_norm_eps
        return model.eval()

    @contextmanager
    def _patched(self) -> Iterator[None]:
        interleaved = modeling_glm_moe_dsa.apply_rotary_pos_emb_interleave

        def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
            is_indexer = unsqueeze_dim == 2  # its heads follow its tokens
            if not self.fields.get("indexer_rope_interleave" if is_indexer else "rope_interleave", True):
                q, k = (torch.stack(x.chunk(2, -1), -1).flatten(-2) for x in (q, k))
            return interleaved(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)

        with (
            mock.patch.object(modeling_glm_moe_dsa, "apply_rotary_pos_emb_interleave", rotate),
            sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
            torch.no_grad(),
        ):
            yield

    def logprobs(self, ids: Sequence[int], dtype: torch.dtype = torch.float32, n_rounded: int = 0) -> Tensor:
        """[len(ids), vocabulary], on the CPU: row i is the distribution of the token after ids[i].

        For the first n_rounded tokens, the inputs of FP8 matrices other than kv_b_proj are rounded to FP8.
        """
        model, tokens = self._model(dtype), torch.tensor([list(ids)], device=self.device)
        weights = [x for name, x in model.named_parameters() if name in self.fp8 and "kv_b_proj" not in name]
        cache, hidden = None, []
        for piece, is_rounded in ((tokens[:, :n_rounded], True), (tokens[:, n_rounded:], False)):
            if piece.numel() == 0:
                continue
            with self._patched(), ExitStack() as stack:
                if is_rounded:
                    stack.enter_context(_RoundingInputs(weights))
                output = model(input_ids=piece, past_key_values=cache, use_cache=n_rounded > 0)
            cache = output.past_key_values
            hidden.append(output.last_hidden_state[0])
        return F.linear(torch.cat(hidden), self.head.to(dtype)).float().log_softmax(-1).cpu()
