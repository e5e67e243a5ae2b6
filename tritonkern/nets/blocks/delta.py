"""The gated delta rule's block: in_proj, a causal conv, the recurrence, a gated RMS norm and out_proj."""

from torch import Tensor

from tritonkern.cache.states import CacheShape, RecurrentState, StatePool
from tritonkern.delta.ops import MAX_KEY_DIM, delta_record, delta_scan, delta_step
from tritonkern.layers.norms import gated_group_norm
from tritonkern.mmq.prologue import Rows
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.blocks.conv import Conv
from tritonkern.nets.projection import read_projection, tensor_names
from tritonkern.nets.reader import Reader


class Delta:
    def __init__(self, reader: Reader) -> None:
        hparams = reader.hparams
        self.key_dim, self.eps = hparams.count("ssm.state_size", most=MAX_KEY_DIM), hparams.eps
        self.heads, key_heads = hparams.count("ssm.time_step_rank"), hparams.count("ssm.group_count")
        inner = self.heads * self.key_dim
        hparams.require("ssm.inner_size", inner)
        if self.heads % key_heads:
            raise hparams.wrong("ssm.time_step_rank", f"a multiple of the {key_heads} key heads")
        self.head_order = "tiled" if hparams.flag("ssm.v_head_reordered", True) else "grouped"
        self.conv = Conv(reader, [key_heads * self.key_dim, key_heads * self.key_dim, inner])
        channels = len(self.conv.weight)
        self.in_proj = read_projection(
            reader,
            hparams.hidden_size,
            tensor_names(reader, {"attn_qkv": channels, "attn_gate": inner}, fused="attn_qkv_gate")
            | tensor_names(reader, {"ssm_beta": self.heads, "ssm_alpha": self.heads}, fused="ssm_beta_alpha"),
        )
        self.A, self.dt_bias = (reader.floats(name, self.heads) for name in ("ssm_a", "ssm_dt.bias"))
        self.norm = reader.floats("ssm_norm.weight", self.key_dim).repeat(self.heads, 1)
        self.out_proj = read_projection(reader, inner, {"ssm_out": hparams.hidden_size})
        self.scratch = 4 * inner + 2 * channels + 2 * self.heads

    def new_state(self, shape: CacheShape) -> RecurrentState:
        states = self.A.new_zeros((shape.slots, self.heads, self.key_dim, self.key_dim))
        return RecurrentState(self.conv.new_pool(shape), StatePool(states, delta_record(states, shape.drafts + 1)))

    def __call__(self, x: Rows, state: RecurrentState, batch: ForwardBatch) -> tuple[Tensor, ...]:
        y, gate = self.recur(self.in_proj(x), state, batch)
        return self.out_proj(gated_group_norm(y.view(gate.shape), gate, self.norm, self.eps, gate_first=False))

    def recur(self, projected: tuple[Tensor, ...], state: RecurrentState, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """The recurrence's output and its gate, from in_proj's."""
        inputs, gate, beta, alpha = projected
        q, k, v = (part.unflatten(2, (-1, self.key_dim)) for part in self.conv(inputs, state.window, batch))
        gates = batch.by_sequence(alpha, -1), batch.by_sequence(beta, -1)
        options = {"normalize": True, "A": self.A, "dt_bias": self.dt_bias, "beta_sigmoid": True}
        y = batch.recur(delta_scan, delta_step, state.scan, q, k, v, *gates, **options, head_order=self.head_order)
        return y, gate
