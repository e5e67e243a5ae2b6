"""Layers whose weights stay quantized. They are for inference, and refuse an input that needs a gradient."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonkern.mmq import Experts, moe_block
from tritonkern.modules.parameter import QuantParameter
from tritonkern.quant import QuantWeight, embed
from tritonkern.quant.weight import check_weight
from tritonkern.runtime.checks import check_tensor


class QuantLinear(nn.Module):
    """[..., K] -> [..., N] in the input's dtype, for a weight [N, K] and a bias [N]."""

    bias: Tensor | None

    def __init__(self, weight: QuantWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        check_weight("weight", weight, 2)
        self.out_features, self.in_features = weight.shape
        self.weight = QuantParameter(weight)
        if bias is not None:
            with torch.no_grad():
                check_tensor("bias", bias, weight.shape[:1], device=weight.device)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))

    def forward(self, input: Tensor) -> Tensor:
        return self.weight.linear(input, self.bias)


class QuantEmbedding(nn.Module):
    """Token ids [...] -> [..., K] in `dtype`, which follows `.to()`. An id outside the table gives zeros."""

    def __init__(self, weight: QuantWeight, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        check_weight("weight", weight, 2)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.weight = QuantParameter(weight, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return embed(self.weight.packed, input, self.weight.dtype)


class QuantExperts(nn.Module):
    """An MoE block: down(activation(up x)), or with a gate, down(activation(gate x) * up x).

    up and gate are [experts, inner, K], and down is [experts, N, inner]. `activation` is "silu" or "relu2".
    """

    def __init__(
        self, up: QuantWeight, down: QuantWeight, gate: QuantWeight | None = None, activation: str = "silu"
    ) -> None:
        super().__init__()
        self._experts, self.activation = Experts(up, down, gate, activation), activation
        self.up, self.down = QuantParameter(up), QuantParameter(down)
        self.gate = QuantParameter(gate) if gate else None
        self.register_load_state_dict_post_hook(QuantExperts._refresh)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """x [T, K], expert_ids and weights [T, top_k] -> [T, N]: the weighted sum of each token's experts."""
        return moe_block(x, self._experts, expert_ids, weights)

    def _refresh(self, *_: Any) -> None:
        """`Experts` holds figures that it derives from the weights, on their device."""
        gate = self.gate.packed if self.gate else None
        self._experts = Experts(self.up.packed, self.down.packed, gate, self.activation)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self._experts.up is not self.up.packed:
            self._refresh()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_experts": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._refresh()
