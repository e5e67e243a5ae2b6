"""Runs one weight's GEMM with any tile: for its launches, its result and its time."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tritonkern.mmq.kernel import launch_matmul
from tritonkern.mmq.prologue import Rows, prepare
from tritonkern.mmq.routing import Routes, route
from tritonkern.mmq.schedule import Split
from tritonkern.mmq.tiles import Tile, default_choice, with_tuning
from tritonkern.quant.packing import pack
from tritonkern.ref import matmul as ref
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.ref.formats import format_of
from tritonkern.runtime.capture import capturing
from tritonkern.runtime.device import device_props
from tritonkern.runtime.launch import Launch, ceil_div, recording
from tritonkern.runtime.tuning import Tuned
from tritonkern.synthetic.weights import random_blocks
from tritonkern.timing.block_check import CheckError
from tritonkern.timing.clocks import seconds
from tritonkern.validation.cases import Inputs
from tritonkern.validation.tune.jobs import TuningJob

# Timed calls rotate over this many bytes of weights, so that they come from memory and not from a cache.
ROTATED_BYTES, MOST_CALLS = 256 << 20, 32
# A GPU's clocks fall while kernels compile, so a timing lasts this long, and its best replay counts.
LEAST_SECONDS, LEAST_REPLAYS = 0.03, 3
# Experts repeat after this many. The reference takes this many tokens and rows.
DISTINCT_EXPERTS, SAMPLED_TOKENS, SAMPLED_ROWS = 7, 2, 256
DEFAULT = Tuned({})


class TrialWeights:
    """A job's random weight, as blocks for the reference and as packed `copies` for the kernel."""

    def __init__(self, job: TuningJob, device: torch.device) -> None:
        gemm, self.job, self.device = job.gemm, job, device
        distinct = (min(gemm.experts, DISTINCT_EXPERTS),) if gemm.experts else ()
        blocks = random_blocks(job.ggml_type, (*distinct, gemm.n, gemm.k), device)
        data, self.last_rows = pack(blocks, format_of(job.ggml_type), device), blocks[..., -SAMPLED_ROWS:, :].clone()
        if gemm.experts:
            data = data[torch.arange(gemm.experts, device=device) % DISTINCT_EXPERTS]
        copies = min(ceil_div(ROTATED_BYTES, data.nbytes), MOST_CALLS) if device.type == "cuda" else 1
        self.copies = [data, *(data.clone() for _ in range(copies - 1))]


class Trial:
    """A GEMM of `tokens` tokens. The first token's input and experts are the same for every count."""

    def __init__(self, weights: TrialWeights, tokens: int, dtype: torch.dtype = torch.bfloat16) -> None:
        job, device = weights.job, weights.device
        self.weights, self.props, self.gemm = weights, device_props(device), job.gemm._replace(tokens=tokens)
        self.default = default_choice(self.props, self.gemm, None, job.ggml_type)
        inputs, most, experts = Inputs(device), max(job.counts), self.gemm.experts
        self.x = inputs.halves(most, self.gemm.k)[:tokens]
        self.operand = prepare(Rows(self.x, None), self.props, "f16")
        self.calls = 1 if device.type != "cuda" else MOST_CALLS if job.decoding else max(len(weights.copies) // 4, 2)
        self.ids = None
        self.routes: Sequence[Routes | None] = [None]
        if experts:
            ids = [inputs.floats(most, experts)[:tokens].topk(self.gemm.top_k).indices for _ in range(self.calls)]
            self.ids, self.routes = (
                ids[0],
                [route(self.props, each.int(), experts, self.default[0].block_m) for each in ids],
            )
        self.out = self.x.new_empty((tokens * self.gemm.top_k, self.gemm.n), dtype=dtype)
        self._expected: Tensor | None = None

    def choice(self, candidate: Tuned) -> tuple[Tile, Split]:
        return with_tuning(self.props, self.gemm, self.default[0], candidate) if candidate.tile else self.default

    def run(self, candidate: Tuned, call: int = 0) -> None:
        """Launch it once. Each `call` has another copy of the weight, and other routes."""
        copies, ggml_type = self.weights.copies, int(self.weights.job.ggml_type)
        data, routes = copies[call % len(copies)], self.routes[call % len(self.routes)]
        launch_matmul(self.props, self.operand, data, ggml_type, self.out, *self.choice(candidate), routes)

    def launches(self, candidate: Tuned) -> list[Launch]:
        with recording(self.props) as launches:
            self.run(candidate)
        return launches

    def result(self, candidate: Tuned) -> Tensor:
        """It lasts until the next call. What the candidate does not write is NaN."""
        self.out.fill_(torch.nan)
        self.run(candidate)
        return self.out

    def is_right(self, candidate: Tuned) -> bool:
        """Every element must be the default tile's, to within the rounding of the output. Outputs are about 1."""
        if self._expected is None:
            self._expected = self._checked_default().clone()
        pairs = zip(self.result(candidate).split(2048), self._expected.split(2048), strict=True)
        close = [torch.isclose(out.float(), expected.float(), rtol=2**-7, atol=1e-3).all() for out, expected in pairs]
        return bool(torch.stack(close).all())

    def _checked_default(self) -> Tensor:
        x, w = self.x[-SAMPLED_TOKENS:].double(), (self.weights.last_rows, self.weights.job.ggml_type)
        if self.ids is None:
            expected = ref.matmul(x, w)
        else:
            expected = ref.moe_matmul(x, w, self.ids[-SAMPLED_TOKENS:] % DISTINCT_EXPERTS).flatten(0, 1)
        out = self.result(DEFAULT)
        error = relative_error(out[-len(expected) :, -SAMPLED_ROWS:], expected, per_row=True)
        if not error <= TOLERANCES["matmul"][torch.bfloat16] or not out.isfinite().all():
            raise CheckError(f"the default tile for {self.weights.job.key} is wrong: run `tritonkern check`")
        return out

    def seconds(self, candidate: Tuned) -> float:
        """Of one call, at best. The candidate has run before, so its code is loaded."""
        device = self.weights.device
        run = partial(self._calls, candidate)
        if device.type != "cuda":
            return seconds(run, device)
        with capturing() as graph:  # a decode matmul is shorter than its launch
            run()
        times: list[float] = []
        while len(times) < LEAST_REPLAYS or sum(times) < LEAST_SECONDS:
            times.append(seconds(graph.replay, device))
        return min(times) / self.calls

    def gain(self, candidate: Tuned) -> float:
        """The default is timed before and after, so a drifting clock cannot flatter the candidate."""
        before, own, after = map(self.seconds, (DEFAULT, candidate, DEFAULT))
        return min(before, after) / own

    def _calls(self, candidate: Tuned) -> None:
        for call in range(self.calls):
            self.run(candidate, call)
