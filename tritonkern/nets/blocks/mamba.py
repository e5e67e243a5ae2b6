"""The Mamba-2 block: a projection, a conv, the scan, a gated norm and a projection back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonkern.cache.slots import Pool, Recurrent, Room, Step
from tritonkern.layers.norms import gated_group_norm
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.blocks.conv import Conv
from tritonkern.nets.reader import Reader
from tritonkern.ssd import ssd_scan, ssd_step
from tritonkern.ssd.ops import MAX_KEYS, ssd_record


class Mamba:
    def __init__(self, reader: Reader) -> None:
        settings = reader.settings
        inner, self.state_dim = settings.count("ssm.inner_size"), settings.count("ssm.state_size", most=MAX_KEYS)
        self.heads, self.groups = settings.count("ssm.time_step_rank"), settings.count("ssm.group_count")
        if inner % self.heads or self.heads % self.groups:
            raise settings.wrong("ssm.time_step_rank", f"a divisor of {inner} and a multiple of {self.groups}")
        self.head_dim, self.eps = inner // self.heads, settings.number("ssm.norm_epsilon", settings.eps)
        self.conv = Conv(reader, [inner, self.groups * self.state_dim, self.groups * self.state_dim])
        channels = len(self.conv.weight)
        self.inward = reader.stacked(settings.width, {"ssm_in": [inner, channels, self.heads]})
        self.dt_bias, self.A, self.D = (reader.floats(name, self.heads) for name in ("ssm_dt.bias", "ssm_a", "ssm_d"))
        self.norm = reader.floats("ssm_norm.weight", self.groups, inner // self.groups)
        self.outward = reader.projection(inner, {"ssm_out": settings.width})
        self.scratch = 3 * inner + 2 * channels + self.heads

    def new_state(self, room: Room) -> Recurrent:
        states = self.A.new_zeros((room.slots, self.heads, self.head_dim, self.state_dim))
        return Recurrent(self.conv.new_pool(room), Pool(states, ssd_record(states, room.drafts + 1)))

    def __call__(self, x: Rows, state: Recurrent, step: Step) -> tuple[Tensor, ...]:
        gate, inputs, dt = self.inward(x)
        scan = self.scan_arguments(self.conv(inputs, state.window, step), step.by_sequence(dt, -1))
        y = step.recur(ssd_scan, ssd_step, state.scan, *scan)
        return self.outward(gated_group_norm(y.view(gate.shape), gate, self.norm, self.eps))

    def scan_arguments(self, convolved: Sequence[Tensor], dt: Tensor) -> tuple[Any, ...]:
        """x, dt, A, B, C, D, z, dt_bias and dt_softplus. The gate is left to the norm, which applies it in float32."""
        x, B, C = convolved
        B, C = (part.unflatten(2, (self.groups, -1)) for part in (B, C))
        return x.unflatten(2, (self.heads, -1)), dt, self.A, B, C, self.D, None, self.dt_bias, True
