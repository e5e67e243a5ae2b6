import gc

import pytest
import torch

from tritonkern.runtime.capture import capturing


@pytest.mark.large
def test_a_graph_that_is_garbage_does_not_ruin_a_capture(device):
    x = torch.ones(4, device=device)
    with capturing() as old:
        x.add_(1)
    cycle = [old]
    cycle.append(cycle)
    gc.collect()
    del old
    with capturing() as graph:
        del cycle
        clutter = [[] for _ in range(3_000_000)]  # enough new objects for a full collection
        x.mul_(3)
    del clutter
    graph.replay()
    assert x.tolist() == [3] * 4 and gc.isenabled()
