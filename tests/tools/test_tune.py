"""The search runs real kernels. Its clock is replaced by a rule, so that the winner is known."""

import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.models import resized
from tritonkern.mmq import matmul, moe_matmul
from tritonkern.mmq.tiles import TOKEN_BUCKETS, Gemm, choose, key_of
from tritonkern.runtime import tuning
from tritonkern.runtime.device import KNOWN_DEVICES, device_props
from tritonkern.runtime.launch import recording
from tritonkern.runtime.tuning import Tuned
from tritonkern.synthetic.model import synthetic_model, write_gguf
from tritonkern.timing.block_check import CheckError
from tritonkern.tools.cli import main
from tritonkern.validation.cases import Inputs
from tritonkern.validation.health import Health
from tritonkern.validation.tune import screening, search, trials
from tritonkern.validation.tune.jobs import model_jobs, weight_jobs

DENSE, ROUTED = Gemm(1, 1, 0, 64, 128, "f16"), Gemm(1, 1, 2, 64, 128, "f16")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, str(tmp_path))
    tuning.read_tuning.cache_clear()
    yield tmp_path
    tuning.read_tuning.cache_clear()
    choose.cache_clear()


class MarkedWins(trials.Trial):
    def seconds(self, candidate):
        return 1.0 if candidate.tile.get("occupancy") == 7 else 2.0


def marked(trial, around):
    """The one candidate is the default tile, marked by an `occupancy` of 7, so that nothing more is compiled."""
    return [Tuned(around.tile | {"occupancy": 7}, around.split)]


def jobs_of(device, gemm):
    return list(weight_jobs(device_props(device), Type.Q4_0, gemm, 128))


def tune(job, device, trial=MarkedWins, neighbours=marked, budget=600):
    (outcome,) = search.tune([job], device, budget, lambda: None, search.Strategy(trial, neighbours))
    return outcome


def test_each_length_of_a_model_has_a_job():
    props = KNOWN_DEVICES["gfx90a"]
    jobs = model_jobs(props, [synthetic_model("nemotron-super", 2)])
    keys = [job.key for job in jobs]
    assert len(set(keys)) == len(keys)
    assert [job.key for job in jobs if job.gemm.n == 131072] == ["Q6_K 131072x4096 decode"]
    for gemm in Gemm(1, 1, 0, 18560, 4096, "f16"), Gemm(1, 22, 512, 2688, 1024, "f16"):
        for sized in (gemm._replace(tokens=tokens) for tokens in range(1, TOKEN_BUCKETS[-1], 37)):
            assert key_of(sized, Type.Q4_K, choose(props, sized, None, Type.Q4_K)[0]) in keys
    assert keys.index("Q4_K 18560x4096 tokens 2048") < keys.index("Q4_K 18560x4096 tokens 128")


@pytest.mark.parametrize("index", [0, 1], ids=["decode", "prefill"])
def test_every_neighbour_of_the_default_is_right(device, index):
    job = jobs_of(device, ROUTED._replace(k=1024 if index == 0 else 128))[index]
    outcome = tune(job._replace(counts=(job.gemm.tokens,)), device, trials.Trial, search.neighbours, budget=0)
    assert outcome.wrong == 0 and outcome.tried >= 6 and "block_m" not in outcome.tuned.tile


def test_the_winner_is_stored_and_chosen(device):
    job = jobs_of(device, DENSE)[0]._replace(counts=(1, 4, 64))
    outcome = tune(job, device)
    assert (outcome.tuned.gain, outcome.tuned.finished) == (2, True)
    assert tuning.read_tuning(device_props(device)) == {"Q4_0 64x128 decode": outcome.tuned}
    choices = {choose(device_props(device), DENSE._replace(tokens=tokens), None, Type.Q4_0) for tokens in range(1, 65)}
    ((tile, _),) = {(tile._replace(block_m=0), split) for tile, split in choices}
    assert tile.occupancy == 7


@pytest.mark.parametrize("experts", [(), (2,)], ids=["dense", "routed"])
def test_the_ops_use_the_tuning_file(experts):
    props, inputs = KNOWN_DEVICES["gfx90a"], Inputs(torch.device("meta"))
    tuning.write_tuning(props, {f"Q4_0 {'2x' * len(experts)}64x128 decode": Tuned({"num_stages": 5})})
    choose.cache_clear()
    x, w, ids = inputs.halves(3, 128), inputs.weight(Type.Q4_0, *experts, 64, 128), inputs.choices(2, 3, 1)
    with recording(props) as launches:
        moe_matmul(x, w, ids) if experts else matmul(x, w)
    assert launches[-1].options["TILE"].NUM_STAGES == 5


def skips_rows(out, before):
    out[-1] = before[-1]


def loses_a_sum(out, before):
    out[-1, -1] += 0.05


def depends_on_the_batch(out, before):
    out.view(torch.int16)[0, 0] ^= len(out) == 64


@pytest.mark.parametrize("fault", [skips_rows, loses_a_sum, depends_on_the_batch])
def test_a_fast_candidate_that_is_wrong_is_rejected(device, fault):
    class Faulty(MarkedWins):
        def run(self, candidate, call=0):
            before = self.out.clone()
            super().run(candidate, call)
            if candidate.tile.get("occupancy") == 7:
                fault(self.out, before)

    outcome = tune(jobs_of(device, DENSE)[0]._replace(counts=(4, 64)), device, Faulty)
    assert (outcome.wrong, outcome.tuned.tile, outcome.tuned.finished) == (1, {}, True)


def test_a_winner_must_not_lose_at_another_count(device):
    class SlowAlone(MarkedWins):
        def gain(self, candidate):
            return 0.8 if self.gemm.tokens == 1 else 2.0

    assert tune(jobs_of(device, DENSE)[0]._replace(counts=(1, 4)), device, SlowAlone).tuned.tile == {}


def test_a_wrong_default_stops_the_search(device):
    class Zeros(MarkedWins):
        def run(self, candidate, call=0):
            self.out.zero_()

    with pytest.raises(CheckError, match="default tile for Q4_0 64x128 decode is wrong"):
        tune(jobs_of(device, DENSE)[0], device, Zeros)


def test_the_command_keeps_to_its_budget_and_resumes(device, folder, monkeypatch, capsys):
    def run(*arguments):
        return main(["tune", str(model), "--max-tokens", "64", "--device", str(device), *arguments])

    def finish(self, start, deadline):
        searched.append(self.job.key)
        if len(searched) == 2:
            raise KeyboardInterrupt
        return search.SearchOutcome(self.job, Tuned({}, finished=True), 1.0, 1, 0, 0)

    model, searched, clock = folder / "tiny.gguf", [], count(step=10)
    write_gguf(resized("mamba2-tiny", pattern="M"), model)
    monkeypatch.setattr(search._Search, "run", finish)
    monkeypatch.setattr(search, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    assert run("--budget", "5") == 0 and "1 of 3 matmuls" in capsys.readouterr().err
    assert run() == 130 and "1 of 3 matmuls" in capsys.readouterr().err
    assert run() == 0 and "3 of 3 matmuls" in capsys.readouterr().err
    assert len(set(searched)) == 3 and searched[3:] == [searched[1]]  # the interrupted one went last

    path = tuning.tuning_path(device_props(device))
    path.write_text("{")
    tuning.read_tuning.cache_clear()
    assert run() == 1 and str(path) in capsys.readouterr().err
    assert run("--again") == 0 and len(searched) == 7
    monkeypatch.setattr(Health, "_celsius", lambda self: 96.0)
    assert run("--again") == 1 and "at 96 C" in capsys.readouterr().err and len(searched) == 7


def test_the_references_have_nothing_to_tune(references, capsys):
    assert main(["tune", "--device", "cpu"]) == 1 and "needs a GPU" in capsys.readouterr().err


def test_the_screen_survives_a_tile_that_spills_overflows_or_does_not_compile(request):
    """Nothing compiles in Triton's interpreter, so this runs the file's last lines in a new process."""
    if request.config.getoption("--gpu"):
        pytest.skip("compiling for AMD needs no GPU, so it runs without --gpu")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, Path(__file__)], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


if __name__ == "__main__":
    props = KNOWN_DEVICES["gfx1151"]
    trials.device_props = lambda device: props
    with recording(props):
        job = list(weight_jobs(props, Type.Q4_0, Gemm(1, 1, 0, 1024, 1024, "f16"), 128))[1]
        trial = trials.Trial(trials.TrialWeights(job, torch.device("meta")), 128)
    small = {"block_m": 32, "block_n": 32, "block_k": 32, "num_warps": 2, "num_stages": 2}
    changes = {}, {"block_m": 128, "block_n": 128}, {"block_m": 64, "block_k": 512, "num_warps": 16}, {"block_k": 48}
    candidates = [trial.launches(Tuned(small | change)) for change in changes]
    assert screening.Screen(props).usable(candidates) == [True, False, False, False]
    assert screening.Screen(props, seconds=0).usable(
        [trial.launches(Tuned(small | {"block_m": 256, "block_n": 256}))]
    ) == [False]
