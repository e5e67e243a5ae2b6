"""The Mamba-2 block: in_proj, a causal conv, SSD, a gated RMS norm and out_proj."""

from torch import Tensor

from tritonkern.cache.states import CacheShape, RecurrentState, StatePool
from tritonkern.layers.norms import gated_group_norm
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.blocks.conv import Conv
from tritonkern.nets.projection import read_projection
from tritonkern.nets.reader import Reader
from tritonkern.ssd import ssd_scan, ssd_step
from tritonkern.ssd.ops import MAX_KEY_DIM, ssd_record


class Mamba:
    def __init__(self, reader: Reader) -> None:
        hparams = reader.hparams
        inner, self.state_dim = hparams.count("ssm.inner_size"), hparams.count("ssm.state_size", most=MAX_KEY_DIM)
        self.heads, self.groups = hparams.count("ssm.time_step_rank"), hparams.count("ssm.group_count")
        if inner % self.heads or self.heads % self.groups:
            raise hparams.wrong("ssm.time_step_rank", f"a divisor of {inner} and a multiple of {self.groups}")
        self.head_dim, self.eps = inner // self.heads, hparams.number("ssm.norm_epsilon", hparams.eps)
        self.conv = Conv(reader, [inner, self.groups * self.state_dim, self.groups * self.state_dim])
        channels = len(self.conv.weight)
        self.in_proj = read_projection(reader, hparams.hidden_size, {"ssm_in": [inner, channels, self.heads]})
        self.dt_bias, self.A, self.D = (reader.floats(name, self.heads) for name in ("ssm_dt.bias", "ssm_a", "ssm_d"))
        self.norm = reader.floats("ssm_norm.weight", self.groups, inner // self.groups)
        self.out_proj = read_projection(reader, inner, {"ssm_out": hparams.hidden_size})
        self.scratch = 3 * inner + 2 * channels + self.heads

    def new_state(self, shape: CacheShape) -> RecurrentState:
        states = self.A.new_zeros((shape.slots, self.heads, self.head_dim, self.state_dim))
        return RecurrentState(self.conv.new_pool(shape), StatePool(states, ssd_record(states, shape.drafts + 1)))

    def __call__(self, x: Rows, state: RecurrentState, batch: ForwardBatch) -> tuple[Tensor, ...]:
        y, gate = self.recur(self.in_proj(x), state, batch)
        return self.out_proj(gated_group_norm(y.view(gate.shape), gate, self.norm, self.eps))

    def recur(self, projected: tuple[Tensor, ...], state: RecurrentState, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """The recurrence's output and its gate, from in_proj's."""
        gate, inputs, dt = projected
        values, B, C = self.conv(inputs, state.window, batch)
        values, B, C = values.unflatten(2, (self.heads, -1)), *(each.unflatten(2, (self.groups, -1)) for each in (B, C))
        # The gate z is left to the norm, which applies it in float32.
        ssd_inputs = values, batch.by_sequence(dt, -1), self.A, B, C, self.D, None, self.dt_bias, True
        return batch.recur(ssd_scan, ssd_step, state.scan, *ssd_inputs), gate
