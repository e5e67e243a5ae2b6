"""Compiles a model's kernels at load, so that no request waits for the compiler."""

import torch
from tqdm import tqdm

from tritonkern.matmul.tiles import TOKEN_BUCKETS
from tritonkern.model.plan import MICRO_BATCHES, Plan
from tritonkern.model.runner import Runner
from tritonkern.runtime.card import Card, describe
from tritonkern.runtime.compiling import distinct, precompile
from tritonkern.runtime.launch import Launch, recording


def model_launches(plan: Plan, card: Card) -> list[Launch]:
    """One launch of each compiled variant that the model can need on `card`, found by passes on the meta device."""
    network, largest = plan.outline, plan.micro_batch(plan.first_capacity)
    lengths = sorted({min(length, largest) for length in (1, *TOKEN_BUCKETS, *MICRO_BATCHES)})
    slots = torch.empty(1, dtype=torch.int64, device="meta")
    # On AMD a tensor past 2 GiB has its own variant, so the largest cache is tried too.
    first, full = (network.new_cache(plan.slots, capacity) for capacity in (plan.first_capacity, plan.context))
    passes = [(first, length, False) for length in lengths] + [(first, 1, True)]
    if max(full.sizes(), default=0) >= 2**31:
        passes += [(full, length, decoding) for _, length, decoding in passes]
    with recording(card) as launches:
        for cache, length, decoding in passes:
            network.logits(network.forward(slots.new_empty((1, length)), slots, cache, decoding))
    return distinct(launches, card)


def warm_up(runner: Runner, progress: bool) -> None:
    """Compile on every core, load the code onto the GPU, and capture the decode step."""
    device = runner.plan.device
    card = describe(device)
    launches = model_launches(runner.plan, card)
    compiled = precompile(launches, card)
    bar = tqdm(compiled, "Compiling kernels", len(launches), leave=False, disable=None if progress else True)
    with torch.cuda.device(device):
        for launch in bar:
            # Indexing a compiled kernel by a grid builds its launcher and loads it.
            launch.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.options)[1, 1, 1]
    token = torch.zeros(1, dtype=torch.int64, device=device)
    runner.prefill(token)
    runner.clear()
    runner.decode(token[None])
    runner.clear()
