"""What two of the test models need beyond attention: gpt-oss's experts and Qwen3.5's linear attention."""

from itertools import pairwise

import torch
from torch.nn.functional import conv1d, normalize, silu, softplus

__all__ = ["cpu_fused_moe", "cpu_prepack_moe_weight"]


def cpu_prepack_moe_weight(weight, isa):
    return weight


def cpu_fused_moe(out, states, up, down, up_bias, down_bias, weights, experts, activation, *_):
    if activation != "swigluoai":
        raise NotImplementedError("The stand-in for experts has only gpt-oss's activation.")
    out.zero_()
    for expert in experts.unique().tolist():
        rows, places = (experts == expert).nonzero(as_tuple=True)
        mixed = states[rows] @ up[expert].T + up_bias[expert]
        gate, linear = mixed[:, 0::2].clamp(max=7), mixed[:, 1::2].clamp(-7, 7)
        result = (gate * torch.sigmoid(1.702 * gate) * (linear + 1)) @ down[expert].T + down_bias[expert]
        out.index_add_(0, rows, result * weights[rows, places, None])


def _gated_delta_rule(layer, metadata, mixed, b, a, out):
    """One request and one token at a time. The layer's cache has the convolution's inputs and the rule's state."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    inputs, states = layer.kv_cache
    inputs = inputs if is_conv_state_dim_first() else inputs.mT
    starts = metadata.non_spec_query_start_loc.tolist()
    for request, (first, stop) in enumerate(pairwise(starts)):
        slot = metadata.non_spec_state_indices_tensor[request]
        if request >= metadata.num_decodes and not metadata.has_initial_state[request]:
            inputs[slot], states[slot] = 0, 0
        window = torch.cat([inputs[slot], mixed[first:stop].T], 1)
        inputs[slot] = window[:, stop - first :]
        convolved = silu(conv1d(window, layer.conv1d.weight, layer.conv1d.bias, groups=len(window))).T
        query, key, value = (part[0] for part in layer.rearrange_mixed_qkv(convolved.contiguous()))
        query, key = (normalize(x, dim=-1).repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
        decays = (-layer.A_log.exp() * softplus(a[first:stop] + layer.dt_bias)).exp()
        state = states[slot]  # (heads, value size, key size)
        for at, (q, k, v, decay) in enumerate(zip(query, key, value, decays, strict=True), first):
            state = state * decay[:, None, None]
            state = state + (b[at].sigmoid()[:, None, None] * (v[..., None] - state @ k[..., None])) * k[:, None]
            out[at] = (state @ q[..., None])[..., 0] * q.shape[-1] ** -0.5
        states[slot] = state


def cpu_gdn_attention_core(mixed_qkv, b, a, core_attn_out, layer_name):
    from vllm.forward_context import get_forward_context

    context = get_forward_context()
    layer = context.no_compile_layers[getattr(layer_name, "value", layer_name)]
    if context.attn_metadata is not None:
        _gated_delta_rule(layer, context.attn_metadata[layer.prefix], mixed_qkv, b, a, core_attn_out)
