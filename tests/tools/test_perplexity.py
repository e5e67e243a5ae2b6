import json
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from tests.models import edited, floats, load_quickly, resized
from tritonkern.synthetic.model import write_gguf
from tritonkern.tools.cli import main

pytestmark = pytest.mark.usefixtures("references")
TEXT = "A token's spelling, <|endoftext|>, is text here.\nSo is the rest of this line."


@pytest.fixture
def run(tmp_path, capsys):
    def run(model, other, *flags):
        for name, file in ("model", model), ("other", other):
            write_gguf(file, tmp_path / f"{name}.gguf")
        (tmp_path / "text").write_bytes(("\ufeff" + TEXT + "\n").replace("\n", "\r\n").encode())
        files = [tmp_path / "model.gguf", "-f", tmp_path / "text", "--against", tmp_path / "other.gguf"]
        return main(["perplexity", *map(str, [*files, *flags]), "--device", "cpu"]), *capsys.readouterr()

    return run


def tiny(**keys):
    file = resized("llama-tiny", pattern="*", ffn=64, vocabulary=300)
    return replace(file, metadata=file.metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize("start", [[], [299]])
def test_the_second_half_of_each_chunk_is_scored(run, start):
    file = tiny(add_bos_token=bool(start), bos_token_id=299)
    other = edited(file, add={"output_norm.weight": floats(0.5, 2, *file.tensors["output_norm.weight"].shape)})
    report = json.loads(run(file, other, "-c", 24, "--json")[1])
    chunks = torch.tensor(start + list(TEXT.encode()))[:72].view(3, 24)
    chunks[:, : len(start)] = torch.tensor(start)
    own, others = (
        torch.cat([model.logits(chunk)[12:23] for chunk in chunks]).log_softmax(1)
        for model in (load_quickly(each, "cpu") for each in (file, other))
    )
    targets, against = chunks[:, 13:].flatten(), report["against"]
    assert (report["chunks"], report["tokens"]) == (3, 33)
    for figure, logprobs in (report["perplexity"], own), (against["perplexity"], others):
        losses = cross_entropy(logprobs, targets, reduction="none")
        assert figure["value"] == pytest.approx(losses.mean().exp().item(), rel=1e-4)
        assert figure["error"] == pytest.approx(figure["value"] * losses.std().item() / 33**0.5, rel=1e-3)
    kl = kl_div(own, others, reduction="batchmean", log_target=True).item()
    assert against["max_kl"] > against["kl"]["value"] == pytest.approx(kl, rel=1e-3)
    assert against["same_top"] == pytest.approx((own.argmax(1) == others.argmax(1)).float().mean().item())


def test_a_file_against_itself_and_bad_input(run):
    file = tiny()
    out = run(file, file, "-c", 8, "--chunks", 2)[1]
    assert "Scored 6 tokens, in 2 chunks" in out and "KL divergence: 0.000000" in out and "100.00%" in out
    assert "a chunk needs 512" in run(file, file)[2]
    assert "at least 4" in run(file, file, "-c", 2)[2]
    assert "different vocabularies" in run(file, tiny(tokens=file.metadata["tokenizer.ggml.tokens"][::-1]))[2]
