"""Has each format's own library pack a matrix and dequantise it again. `scripts/test quantisers` installs them.

Where a library would round its result to the type of its scales, it is given the stored scales in F32.
"""

import functools
import importlib.util
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytest

from .checkpoints import Stored
from .float_models import Floats
from .four_bits import Made
from .uploads import ANY, ATTENTION, ROUTED, SHARED, Maker, Upload

partial = functools.partial


def _module(name: str) -> Any:
    """A library that is absent skips the test, and one that is broken fails it."""
    pytest.importorskip("torch")
    if not importlib.util.find_spec(name.partition(".")[0]):
        pytest.skip(f"{name} is not installed")
    return importlib.import_module(name)


def _made(tensors: Mapping[str, Any], restored: Any) -> Made:
    torch = _module("torch")
    names = {
        torch.uint8: "U8",
        torch.int8: "I8",
        torch.int32: "I32",
        torch.int64: "I64",
        torch.float32: "F32",
    }
    names |= {torch.float8_e4m3fn: "F8_E4M3", torch.bfloat16: "BF16", torch.float16: "F16"}
    stored = {
        name: Stored(
            names[t.dtype], tuple(t.shape), t.contiguous().flatten().view(torch.uint8).numpy().tobytes()
        )
        for name, t in tensors.items()
    }
    return stored, np.ascontiguousarray(restored.detach().float().numpy())


def _tensor(weight: Floats) -> Any:
    return _module("torch").from_numpy(weight.copy())


def _linear(weight: Any) -> Any:
    layer = _module("torch").nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight
    return layer


def compressed_tensors(weight: Floats, preset: str, compressor: str, **changes: Any) -> Made:
    """`preset` names one of the library's schemes, whose arguments for weights take the changes."""
    library, x = _module("compressed_tensors.quantization"), _tensor(weight).bfloat16()
    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights = scheme.weights.model_copy(update=changes)
    groups = x.unflatten(1, (-1, args.group_size or x.shape[1]))
    utils = _module("compressed_tensors.quantization.utils")
    state = {"weight": x}
    if preset.startswith("NVFP4"):
        state["weight_global_scale"] = utils.generate_gparam(x.min(), x.max())
    state["weight_scale"], state["weight_zero_point"] = utils.calculate_qparams(
        groups.amin(2), groups.amax(2), args, state.get("weight_global_scale")
    )
    packer = getattr(_module("compressed_tensors.compressors"), compressor)
    packed = packer.compress(state, scheme)
    if preset.startswith("NVFP4"):
        helpers = _module("compressed_tensors.compressors.nvfp4.helpers")
        codes = helpers.unpack_fp4_from_uint8(
            packed["weight_packed"], *x.shape, dtype=_module("torch").float32
        )
        scales = packed["weight_scale"].float()
        return _made(
            packed, library.dequantize(codes, scales, args=args, global_scale=state["weight_global_scale"])
        )
    # Exponents stay as they are, and their products are exact in BF16.
    widened = {} if preset.startswith("MX") else {"weight_scale": packed["weight_scale"].float()}
    return _made(packed, packer.decompress(packed | widened, scheme)["weight"])


def four_bits(weight: Floats, group: int, *, is_float: bool = False, is_symmetric: bool = True) -> Made:
    """As four_bits.by_formula(), by compressed-tensors."""
    if is_float:
        return compressed_tensors(weight, "NVFP4A16", "NVFP4PackedCompressor")
    return compressed_tensors(
        weight, "W4A16", "PackedQuantizationCompressor", group_size=group, symmetric=is_symmetric
    )


def modelopt_nvfp4(weight: Floats) -> Made:
    kind = _module("modelopt.torch.quantization.qtensor").NVFP4QTensor
    packed, scales, whole = kind.quantize(_tensor(weight), 16)
    restored = packed.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})
    return _made(
        {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}, restored
    )


def modelopt_mxfp8(weight: Floats) -> Made:
    packed, scales = _module("modelopt.torch.quantization.qtensor").MXFP8QTensor.quantize(_tensor(weight))
    return _made({"weight": packed._quantized_data, "weight_scale": scales}, packed.dequantize(scale=scales))


def modelopt_mxfp4(weight: Floats) -> Made:
    packed, scales = _module("modelopt.torch.quantization.qtensor").MXFP4QTensor.quantize(_tensor(weight), 32)
    restored = packed.dequantize(scale=scales, block_sizes={-1: 32})
    return _made(
        {"weight": packed._quantized_data, "weight_scale": scales.reshape(len(weight), -1)}, restored
    )


def modelopt_block_fp8(weight: Floats) -> Made:
    blocks = {-1: 128, -2: 128}
    kind = _module("modelopt.torch.quantization.qtensor").FP8QTensor
    packed, scales = kind.quantize(_tensor(weight), block_sizes=blocks)
    restored = packed.dequantize(scale=scales, block_sizes=blocks)
    return _made({"weight": packed._quantized_data, "weight_scale": scales}, restored)


def _gptq_config(bits: int, group: int, *, is_symmetric: bool, version: int) -> Any:
    library = _module("gptqmodel.quantization")
    kind = {1: library.FORMAT.GPTQ, 2: library.FORMAT.GPTQ_V2}[version]
    return library.QuantizeConfig(
        bits=bits, group_size=group, sym=is_symmetric, desc_act=False, format=kind, offload_to_disk=False
    )


def gptqmodel(weight: Floats, bits: int, group: int, *, is_symmetric: bool = True, version: int = 1) -> Made:
    torch, x = _module("torch"), _tensor(weight)
    quantization, utils = _module("gptqmodel.quantization"), _module("gptqmodel.utils.model")
    config = _gptq_config(bits, group, is_symmetric=is_symmetric, version=version)
    width = group if group > 0 else x.shape[1]
    quantizer = quantization.Quantizer(config)
    quantizer.configure(perchannel=True)
    groups = x.reshape(-1, width)
    groups[1], groups[2] = (
        groups[1].abs(),
        -groups[2].abs(),
    )  # the extreme zero points, where "less one" wraps
    quantizer.find_params(groups, weight=True)

    layer = _module("gptqmodel.nn_modules.qlinear.torch").TorchLinear(
        bits, group, is_symmetric, False, x.shape[1], len(x), register_buffers=True
    )
    scales, zeros = (t.reshape(len(x), -1) for t in (quantizer.scale, quantizer.zero))
    layer.pack_original(_linear(x), scales, zeros, torch.arange(x.shape[1], dtype=torch.int32) // width)
    if version == 1:
        utils.convert_gptq_v2_to_v1_format_module(layer, config)
    tensors = {name: t.clone() for name, t in layer.state_dict().items()}
    if version == 1:
        utils.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    layer.scales = layer.scales.float()
    return _made(
        tensors, _module("gptqmodel.nn_modules.qlinear").PackableQuantLinear.dequantize_weight(layer).T
    )


def _dequantise_awq(layer: Any) -> Any:
    unpack = _module("awq.utils.packing_utils").dequantize_gemm
    return unpack(layer.qweight, layer.qzeros, layer.scales.float(), 4, layer.group_size).T


def autoawq(weight: Floats, group: int) -> Made:
    settings = types.SimpleNamespace(group_size=group, w_bit=4, zero_point=True)
    rounded, scales, zeros = _module("awq.quantize.quantizer").AwqQuantizer.pseudo_quantize_tensor(
        settings, _tensor(weight)
    )
    layer = _module("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        _linear(rounded), 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    return _made(layer.state_dict(), _dequantise_awq(layer))


def auto_round(weight: Floats, packing: str, bits: int, group: int, *, is_symmetric: bool = True) -> Made:
    """Its symmetric scales take the sign of each group's largest value, so half of them are negative."""
    torch, integers = _module("torch"), _module("auto_round.data_type.int")
    rounding = integers.quant_tensor_sym if is_symmetric else integers.quant_tensor_asym
    rounded, scales, zeros = rounding(_tensor(weight), bits=bits, group_size=group)
    layer = _linear(rounded)
    layer.bits, layer.group_size, layer.sym, layer.act_bits = bits, group, is_symmetric, 16
    layer.scale = scales.reshape(len(weight), -1)
    layer.zp = zeros.reshape(len(weight), -1) if torch.is_tensor(zeros) else zeros
    model = torch.nn.ModuleDict({"layer": layer})
    exporter = "export_to_awq" if "awq" in packing else "export_to_autoround"
    _module(f"auto_round.export.{exporter}.export").pack_layer("layer", model, packing)
    packed = model["layer"]
    tensors = {name: t.clone() for name, t in packed.state_dict().items()}
    packed.scales = packed.scales.float()
    if "g_idx" in tensors:
        del packed.g_idx  # which is in order, and with which forward() takes only square matrices
    return _made(
        tensors, _dequantise_awq(packed) if "awq" in packing else packed(torch.eye(weight.shape[1])).T
    )


def _auto_round_upload(packing: str, *, is_symmetric: bool) -> Upload:
    config = {"quant_method": "auto-round", "bits": 4, "sym": is_symmetric, "packing_format": packing}
    maker = partial(auto_round, packing=packing, is_symmetric=is_symmetric)
    wide = 8 if is_symmetric and "awq" not in packing else 4
    return config, {SHARED: partial(maker, bits=4, group=128), ATTENTION: partial(maker, bits=wide, group=32)}


def _gptq_upload(version: int, *, is_symmetric: bool) -> Upload:
    def config() -> Any:
        return _gptq_config(4, 64, is_symmetric=is_symmetric, version=version).to_dict()

    maker = partial(gptqmodel, is_symmetric=is_symmetric, version=version)
    wide = 8 if is_symmetric else 4
    return config, {SHARED: partial(maker, bits=4, group=64), ATTENTION: partial(maker, bits=wide, group=-1)}


def _compressed(preset: str, compressor: str = "PackedQuantizationCompressor", **changes: Any) -> Maker:
    return partial(compressed_tensors, preset=preset, compressor=compressor, **changes)


_COMPRESSED = {"quant_method": "compressed-tensors"}
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}

# As UPLOADS. No library that runs without a GPU writes W4AFP8.
LIBRARY_UPLOADS: dict[str, Upload] = {
    "compressed-tensors-int4": (
        _COMPRESSED,
        {ROUTED: _compressed("W4A16"), ANY: _compressed("W4A16_ASYM", group_size=32)},
    ),
    "compressed-tensors-int8": (
        _COMPRESSED,
        {
            ROUTED: _compressed("W8A16", strategy="group", group_size=128),
            SHARED: _compressed("W8A16", strategy="channel", group_size=None),
            ATTENTION: _compressed("W8A8", "IntQuantizationCompressor"),
        },
    ),
    "compressed-tensors-nvfp4": (_COMPRESSED, {ANY: _compressed("NVFP4A16", "NVFP4PackedCompressor")}),
    "compressed-tensors-mxfp4": (_COMPRESSED, {ANY: _compressed("MXFP4A16", "MXFP4PackedCompressor")}),
    "compressed-tensors-mxfp8": (_COMPRESSED, {ANY: _compressed("MXFP8A16", "MXFP8QuantizationCompressor")}),
    "modelopt-fp4": (_MODELOPT, {SHARED: modelopt_nvfp4, ATTENTION: modelopt_mxfp4}),
    "modelopt-fp8": (_MODELOPT, {SHARED: modelopt_mxfp8, ATTENTION: modelopt_block_fp8}),
    "gptqmodel": _gptq_upload(1, is_symmetric=True),
    "gptqmodel-asymmetric": _gptq_upload(1, is_symmetric=False),
    "gptqmodel-v2-asymmetric": _gptq_upload(2, is_symmetric=False),
    "autoawq": (
        lambda: _module("awq.models._config").AwqConfig(q_group_size=64).to_transformers_dict(),
        {ANY: partial(autoawq, group=64)},
    ),
    "auto-round": _auto_round_upload("auto_round", is_symmetric=True),
    "auto-round-asymmetric": _auto_round_upload("auto_round", is_symmetric=False),
    "auto-round-gptq": _auto_round_upload("auto_round:auto_gptq", is_symmetric=True),
    "auto-round-gptq-asymmetric": _auto_round_upload("auto_round:auto_gptq", is_symmetric=False),
    "auto-round-gptqmodel": _auto_round_upload("auto_round:gptqmodel", is_symmetric=False),
    "auto-round-awq": _auto_round_upload("auto_round:auto_awq", is_symmetric=True),
    "auto-round-awq-asymmetric": _auto_round_upload("auto_round:auto_awq", is_symmetric=False),
}
