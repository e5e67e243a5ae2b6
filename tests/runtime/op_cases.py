"""A small call of a public function for each registered op. Given a device, a case returns (function, keywords)."""

import torch
from gguf import GGMLQuantizationType as Type

from tests.recurrent.cases import CONV, DELTA, SSD, bounds
from tritonkern.attention.ops import attention
from tritonkern.attention.rope import Rope, rope_and_store
from tritonkern.compat import causal_conv1d, mamba_ssm, vllm_gguf
from tritonkern.layers.activations import ffn_activation
from tritonkern.layers.norms import add_rms_norm, gated_group_norm
from tritonkern.layers.router import choose_experts
from tritonkern.mmq import Experts, matmul, moe_block, moe_matmul
from tritonkern.quant import QuantWeight, embed
from tritonkern.ref.attention import KVPages, PagedBatch
from tritonkern.sampling import verify_drafts
from tritonkern.sampling.commit import commit_tokens
from tritonkern.sampling.processors import process_logits
from tritonkern.synthetic.weights import random_blocks

CASES = {}


def case(build):
    CASES[build.__name__.removeprefix("_")] = build
    return build


def floats(device, *shape, dtype=torch.float16):
    return torch.randn(shape).to(device, dtype)


def ints(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def weight(device, *shape):
    return QuantWeight.from_blocks(random_blocks(Type.Q4_0, shape), Type.Q4_0, device)


def routed(device):
    return {"x": floats(device, 3, 64), "expert_ids": ints(device, [[0, 1], [1, -1], [1, 0]])}


def cache(device):
    pages = KVPages(floats(device, 2, 1, 64, 64), floats(device, 2, 1, 4, 64, 16))
    batch = PagedBatch(ints(device, [[0], [1]], torch.int32), ints(device, [1]), ints(device, [5]))
    return {"q": floats(device, 1, 3, 2, 64), "cache": pages, "batch": batch}


def add_recurrent_cases(op):
    def scan(device):
        inputs = op.inputs(device, torch.bfloat16, 7)
        return op.scan, inputs | {"cu_seqlens": bounds(device, [2, 5]), "initial_state": op.states(inputs, 2)}

    def step(device):
        inputs = op.inputs(device, torch.bfloat16, 2)
        states = op.states(inputs, 2)
        pool = {"states": states, "record": op.record(states, 2).fill_(0.5), "slots": ints(device, [1])}
        return op.step, inputs | pool | {"accepted": ints(device, [1]), "speculative": True}

    CASES[op.scan.__name__], CASES[op.step.__name__] = scan, step


for each in SSD, DELTA, CONV:
    add_recurrent_cases(each)


@case
def _expand(device):
    return embed, {"w": weight(device, 32, 64), "ids": ints(device, [3, 31])}


@case
def _matmul(device):
    return matmul, {"x": floats(device, 3, 64), "w": weight(device, 32, 64)}


@case
def _moe_matmul(device):
    return moe_matmul, routed(device) | {"w": weight(device, 2, 32, 64)}


@case
def _moe_block(device):
    experts = Experts(*(weight(device, 2, 64, 64) for _ in range(3)))
    return moe_block, routed(device) | {"experts": experts, "weights": floats(device, 3, 2, dtype=torch.float32)}


@case
def _choose_experts(device):
    return choose_experts, {"logits": floats(device, 3, 12, dtype=torch.float32), "top": 3, "scoring": "softmax"}


@case
def _add_rms_norm(device):
    residual, gains = floats(device, 3, 64, dtype=torch.float32), floats(device, 64, dtype=torch.float32)
    return add_rms_norm, {"residual": residual, "branches": [floats(device, 3, 64)], "weight": gains, "eps": 1e-5}


@case
def _gated_group_norm(device):
    gains = floats(device, 2, 32, dtype=torch.float32)
    return gated_group_norm, {"x": floats(device, 3, 64), "gate": floats(device, 3, 64), "weight": gains, "eps": 1e-5}


@case
def _ffn_activation(device):
    return ffn_activation, {"up": floats(device, 3, 64), "gate": floats(device, 3, 64), "activation": "silu"}


@case
def _rope_and_store(device):
    new = {"k": floats(device, 1, 3, 1, 64), "v": floats(device, 1, 3, 1, 64)}
    return rope_and_store, cache(device) | new | {"rope": Rope(torch.rand(32).to(device), False)}


@case
def _attention(device):
    return attention, cache(device) | {"scale": 0.125, "decoding": True}


@case
def _verify_drafts(device):
    logits, drafts = floats(device, 2, 3, 50, dtype=torch.float32), ints(device, [[1, 2], [3, 4]], torch.int64)
    seed = ints(device, [5, 6], torch.int64)
    return verify_drafts, {"target_logits": logits, "draft_tokens": drafts, "temperature": 1.0, "seed": seed}


@case
def _process_logits(device):
    logits, bias = (floats(device, *shape, dtype=torch.float32) for shape in ((1, 2, 50), (1, 50)))
    rows = {"drafts": ints(device, [[3]], torch.int64), "slots": ints(device, [0], torch.int64)}
    settings, seen = logits.new_tensor([[1, 0, 1, 0, 2, 1, 1, 0]]), ints(device, [[3] * 50], torch.int32)
    tables = {"settings": settings, "seen": seen, "bias": bias, "masks": seen.new_zeros(1, 2, 2)}
    return process_logits, {"logits": logits} | rows | tables


@case
def _commit_tokens(device):
    tokens, stops = ints(device, [[1, 2, 3], [4, -1, -1]], torch.int64), torch.arange(10, device=device).view(2, 5) == 2
    tables = {"slots": ints(device, [0, 1], torch.int64), "stops": stops, "seen": torch.zeros_like(stops).int()}
    rows = {"positions": ints(device, [3, 4]), "lengths": ints(device, [2, 3]), "limits": ints(device, [9, 9])}
    kept = {
        "kept": tokens.new_zeros(2, 16),
        "latest": ints(device, [0, 0], torch.int64),
        "counts": ints(device, [0, 0]),
    }
    return commit_tokens, {"tokens": tokens} | tables | rows | kept


@case
def _selective_update(device):
    x, B = floats(device, 2, 3, 8), floats(device, 2, 1, 16)
    A = -torch.rand(3, 1, 1).to(device).expand(3, 8, 16)
    inputs = {"x": x, "dt": x.abs(), "A": A, "B": B, "C": -B}
    return mamba_ssm.selective_state_update, {"state": floats(device, 2, 3, 8, 16)} | inputs


@case
def _window_update(device):
    inputs = {"x": floats(device, 2, 48), "conv_state": floats(device, 2, 48, 4), "weight": floats(device, 48, 4)}
    return causal_conv1d.causal_conv1d_update, inputs


@case
def _unsort_experts(device):
    order, experts, used = ints(device, [0, 2, 3, 3, 1, 3, 3, 3]), ints(device, [0, 1]), ints(device, [8])
    routing = {"sorted_token_ids": order, "expert_ids": experts, "num_tokens_post_padded": used}
    sizes = {"quant_type": int(Type.Q4_0), "row": 32, "top_k": 1, "tokens": 3}
    return vllm_gguf.ggml_moe_a8, {"X": floats(device, 3, 64), "W": weight(device, 2, 32, 64)} | routing | sizes
