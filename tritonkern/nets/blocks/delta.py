"""The gated delta rule's block: a projection, a conv, the scan, a gated norm and a projection back."""

from typing import Any

from torch import Tensor

from tritonkern.cache.slots import Pool, Recurrent, Room, Step
from tritonkern.delta.ops import MAX_KEYS, delta_record, delta_scan, delta_step
from tritonkern.layers.norms import gated_group_norm
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.blocks.conv import Conv
from tritonkern.nets.reader import Reader


class Delta:
    def __init__(self, reader: Reader) -> None:
        settings = reader.settings
        self.key_dim, self.eps = settings.count("ssm.state_size", most=MAX_KEYS), settings.eps
        self.heads, key_heads = settings.count("ssm.time_step_rank"), settings.count("ssm.group_count")
        inner = self.heads * self.key_dim
        settings.require("ssm.inner_size", inner)
        if self.heads % key_heads:
            raise settings.wrong("ssm.time_step_rank", f"a multiple of the {key_heads} key heads")
        self.order = "tiled" if settings.flag("ssm.v_head_reordered", True) else "grouped"
        self.conv = Conv(reader, [key_heads * self.key_dim, key_heads * self.key_dim, inner])
        channels = len(self.conv.weight)
        self.inward = reader.stacked(
            settings.width,
            reader.spelling({"attn_qkv": channels, "attn_gate": inner}, fused="attn_qkv_gate")
            | reader.spelling({"ssm_beta": self.heads, "ssm_alpha": self.heads}, fused="ssm_beta_alpha"),
        )
        self.A, self.dt_bias = (reader.floats(name, self.heads) for name in ("ssm_a", "ssm_dt.bias"))
        self.norm = reader.floats("ssm_norm.weight", self.key_dim).repeat(self.heads, 1)
        self.outward = reader.projection(inner, {"ssm_out": settings.width})
        self.scratch = 4 * inner + 2 * channels + 2 * self.heads

    def new_state(self, room: Room) -> Recurrent:
        states = self.A.new_zeros((room.slots, self.heads, self.key_dim, self.key_dim))
        return Recurrent(self.conv.new_pool(room), Pool(states, delta_record(states, room.drafts + 1)))

    def __call__(self, x: Rows, state: Recurrent, step: Step) -> tuple[Tensor, ...]:
        inputs, gate, beta, alpha = self.inward(x)
        q, k, v = (part.unflatten(2, (-1, self.key_dim)) for part in self.conv(inputs, state.window, step))
        rates = step.by_sequence(alpha, -1), step.by_sequence(beta, -1)
        y = step.recur(delta_scan, delta_step, state.scan, q, k, v, *rates, **self.scan_options())
        return self.outward(gated_group_norm(y.view(gate.shape), gate, self.norm, self.eps, gate_first=False))

    def scan_options(self) -> dict[str, Any]:
        return {"normalize": True, "A": self.A, "dt_bias": self.dt_bias, "beta_sigmoid": True, "head_order": self.order}
