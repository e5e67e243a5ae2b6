"""The conv with which both recurrent blocks start."""

from torch import Tensor

from tritonkern.cache.states import CacheShape, StatePool
from tritonkern.layers.conv import MAX_WIDTH, causal_conv1d, causal_conv1d_record, causal_conv1d_step
from tritonkern.nets.batch import ForwardBatch
from tritonkern.nets.reader import Reader


class Conv:
    """A causal conv and SiLU, whose channels are then cut into `sizes`."""

    def __init__(self, reader: Reader, sizes: list[int]) -> None:
        taps = reader.hparams.count("ssm.conv_kernel", least=2, most=MAX_WIDTH)
        self.sizes, self.weight = sizes, reader.floats("ssm_conv1d.weight", sum(sizes), taps)
        self.bias = reader.optional_floats("ssm_conv1d.bias", sum(sizes))

    def new_pool(self, shape: CacheShape) -> StatePool:
        channels, taps = self.weight.shape
        windows = self.weight.new_zeros((shape.slots, taps - 1, channels))
        return StatePool(windows, causal_conv1d_record(windows, shape.drafts + 1))

    def __call__(self, x: Tensor, pool: StatePool, batch: ForwardBatch) -> tuple[Tensor, ...]:
        """[batch * length, channels] -> one [batch, length, size] for each size."""
        inputs = batch.by_sequence(x, -1), self.weight, self.bias, "silu"
        return batch.recur(causal_conv1d, causal_conv1d_step, pool, *inputs).split_with_sizes(self.sizes, 2)
