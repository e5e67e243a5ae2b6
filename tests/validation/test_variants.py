"""No pass of any length needs a kernel that the warm-up did not compile, by Triton's own keys for AMD."""

import pytest
import torch

from tests.processes import run_without_interpreter
from tritonkern.engine.passes import PromptChunk
from tritonkern.engine.planner import make_plan
from tritonkern.engine.runner import Runner
from tritonkern.engine.warmup import model_launches
from tritonkern.mmq.tiles import Gemm, choose
from tritonkern.nets.decoder import weights_of
from tritonkern.runtime.compiling import variant
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.launch import recording
from tritonkern.synthetic.model import synthetic_model


def test_no_length_needs_a_variant_outside_the_warmed_set(request):
    """Triton tells variants apart only outside its interpreter, so this runs the file's last lines in a new process."""
    if request.config.getoption("--gpu"):
        pytest.skip("AMD's keys need no GPU, so this runs without --gpu")
    done = run_without_interpreter(__file__)
    assert done.returncode == 0, done.stderr


def telling_lengths(decoder, props, longest):
    """Every length of a pass is put in a class by its matmuls' tiles, and the ends of each class are tried.

    So are the neighbours of the lengths at which a matmul's input or output reaches 2 GiB, and a ladder of odd ones.
    """
    gemms = {Gemm(0, 1, 0, *decoder.output.shape, "f16"): decoder.output.ggml_type}
    for layer in decoder.layers:
        for w in weights_of(layer.block):
            routing = (layer.block.routing.top_k, w.shape[0]) if len(w.shape) == 3 else (1, 0)
            gemms[Gemm(0, *routing, *w.shape[-2:], "f16")] = w.ggml_type
    classes = {}
    for length in range(1, longest + 1):
        choices = (choose(props, each._replace(tokens=length), None, kind) for each, kind in gemms.items())
        classes.setdefault(tuple((tile, any(split)) for tile, split in choices), []).append(length)
    widths = {size * each.top_k * width for each in gemms for width in (each.n, each.k) for size in (2, 4)}
    lengths = {
        *(members[end] for members in classes.values() for end in (0, -1)),
        *(2**31 // width + step for width in widths for step in (-1, 1)),
        *(int(1.3**rung) | 1 for rung in range(40)),
    }
    return sorted(length for length in lengths if length <= longest)


def missed_kernels(file, props):
    made = make_plan(file, torch.device("meta"), slots=5, mtp=None, free_on=lambda _: 64 << 30)
    warmed = {variant(launch, props) for launch in model_launches(made, props)}
    runner, missed = Runner(made.meta_model.shortened(), made), {}
    for index, length in enumerate(telling_lengths(runner.decoder, props, made.micro_batch())):
        sequences = min((1, 1, 3, 5)[index % 4], length)
        chunks = [PromptChunk([0] * len(range(slot, length, sequences)), slot, 0) for slot in range(sequences)]
        with recording(props) as launches:
            list(runner.logits(runner.prefill(chunks, True).outputs, 0, length % 512))
        missed |= {launch.kernel.__name__: length for launch in launches if variant(launch, props) not in warmed}
    return missed


if __name__ == "__main__":
    for arch in ("gfx90a", "gfx1151"):
        for file in (synthetic_model("nemotron-super", 8), synthetic_model("qwen-27b", 4)):
            assert not (missed := missed_kernels(file, KNOWN_DEVICES[arch])), (arch, file.name, missed)
