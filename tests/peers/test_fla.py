"""KDA against flash-linear-attention. glim's operation includes the convolution and the gated norm."""

import pytest
import torch
from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.kda import chunk_kda
from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

from peers.operations import slots, uniform_batch
from peers.timing import print_speedup, random_bf16, relative_error

HEADS, DIM, TAPS, BOUND, EPS = 64, 128, 4, -5.0, 1e-5
CHANNELS = HEADS * DIM


@pytest.mark.parametrize(("n_seqs", "n_new", "goal"), [(1, 8192, 1.4), (1, 1, 1.2), (128, 1, 1.2)])
def test_kda(ops, n_seqs, n_new, goal):
    is_prompt, heads = n_new > 1, (n_seqs, n_new, HEADS, DIM)
    qkv, forget, gate, out = random_bf16(n_seqs, n_new, 3, CHANNELS), *(random_bf16(*heads) for _ in range(3))
    beta, taps = torch.randn(heads[:3]), torch.randn(3, CHANNELS, TAPS) / 2
    a_log, dt_bias, norm = torch.rand(HEADS), torch.randn(CHANNELS) - 3, torch.rand(DIM) + 0.5
    state, history = torch.randn(n_seqs, HEADS, DIM, DIM) / 8, random_bf16(n_seqs, TAPS, 3, CHANNELS)
    our_state = state.clone()
    ours = ops.run(
        "kda", batch=uniform_batch(n_seqs, 0 if is_prompt else 1000, n_new), qkv=qkv, forget=forget, gate=gate,
        beta=beta, out=out, conv_weight=taps, a_log=a_log, dt_bias=dt_bias, norm=norm, recurrent_state=slots(our_state),
        conv_state=slots(history[:, 1:].clone()), n_heads=HEADS, head_dim=DIM, conv_kernel_size=TAPS, gate_bound=BOUND,
        norm_eps=EPS,
    )  # fmt: skip

    parts = [qkv[:, :, i].contiguous() for i in range(3)]
    caches = [history[:, :, i].transpose(1, 2).contiguous() for i in range(3)]
    convolved = []
    options = {"g": forget, "beta": beta, "A_log": a_log, "dt_bias": dt_bias, "lower_bound": BOUND}
    options |= {
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }

    def convolve(i):
        if is_prompt:
            return causal_conv1d(parts[i], taps[i], activation="silu")[0]
        return causal_conv1d_update(parts[i], caches[i], weight=taps[i], activation="silu")[0]

    def recur():
        if is_prompt:
            return chunk_kda(*convolved, **options, safe_gate=True, output_final_state=True)
        return fused_recurrent_kda_fwd(*convolved, **options, initial_state=state, inplace_final_state=True)

    def theirs():
        convolved[:] = [convolve(i).view(heads) for i in range(3)]
        answers, final_state = recur()
        return rms_norm_gated(answers, gate, norm, None, "sigmoid", eps=EPS), final_state

    their_out, their_state = theirs()
    assert relative_error(out, their_out) < 0.015
    assert relative_error(our_state, their_state) < 0.015
    print_speedup(f"KDA, {n_seqs} x {n_new} rows", ours, theirs, recur, goal=goal)
