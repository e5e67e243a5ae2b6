import gguf
import pytest
import torch

from tritonkern.modules import quantize
from tritonkern.modules.quantizer import CPU_CHUNK, QUANTIZABLE
from tritonkern.ref.accuracy import relative_error

# The error of llama.cpp's ggml_quantize_chunk (ggml 0.12, no importance matrix) on each of `samples()`.
LLAMA_CPP = {
    "Q4_0": [0.08617, 0.1312, 0.06555, 0.08617],
    "Q4_1": [0.0786, 0.1064, 0.06124, 0.07862],
    "Q5_0": [0.0426, 0.07209, 0.03142, 0.0426],
    "Q5_1": [0.03793, 0.05271, 0.02945, 0.03805],
    "Q8_0": [0.005349, 0.009568, 0.003758, 0.01082],
    "Q2_K": [0.3011, 0.3713, 0.2334, 0.3011],
    "Q3_K": [0.151, 0.1749, 0.1244, 0.1511],
    "Q4_K": [0.07175, 0.09887, 0.05494, 0.08029],
    "Q5_K": [0.03611, 0.05094, 0.02766, 0.05423],
    "Q6_K": [0.01778, 0.02784, 0.01323, 0.1115],
}


def samples():
    """Weights that are normal, heavy-tailed, uniform and tiny."""
    generator = torch.Generator().manual_seed(0)
    normal, spread = torch.randn(2, 32, 512, generator=generator)
    return [normal / 50, normal * spread.exp() / 50, torch.rand(32, 512, generator=generator) - 0.5, normal * 1e-4]


def decoded(w):
    return torch.tensor(gguf.dequantize(w.to_blocks().cpu().numpy(), w.ggml_type))


@pytest.mark.parametrize("ggml_type", QUANTIZABLE, ids=lambda kind: kind.name)
def test_error_is_no_larger_than_llama_cpps(device, ggml_type):
    weights = torch.stack(samples())
    results = decoded(quantize(weights.to(device), ggml_type))
    for result, exact, limit in zip(results, weights, LLAMA_CPP[ggml_type.name], strict=True):
        assert relative_error(result, exact) <= limit


@pytest.mark.parametrize("ggml_type", QUANTIZABLE, ids=lambda kind: kind.name)
def test_flat_rows_and_lone_weights(ggml_type):
    weights = torch.tensor([0, 0, 3, -3, 1e-30])[:, None].repeat(1, 256)
    weights[1, 77] = 5
    torch.testing.assert_close(decoded(quantize(weights, ggml_type)), weights, rtol=2e-3, atol=1e-20)


def test_chunks_and_strides_change_nothing():
    weights = torch.randn(512, CPU_CHUNK // 512 + 9).bfloat16().T
    halves = [quantize(half.float().contiguous(), "Q4_K").to_blocks() for half in weights.chunk(2)]
    assert torch.equal(quantize(weights.requires_grad_(), "Q4_K").to_blocks(), torch.cat(halves))


@pytest.mark.parametrize(
    ("weights", "ggml_type", "message"),
    [
        (torch.ones(2, 64), "Q4_K", "multiple of 256"),
        (torch.ones(32), "Q8_0", "expected \\[N, K\\]"),
        (torch.ones(2, 256), "IQ2_XS", "cannot quantize to IQ2_XS"),
        (torch.ones(2, 256), "Q4_K_M", "only to Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K$"),
        (torch.full((2, 32), torch.nan), "Q8_0", "NaN"),
        (torch.full((2, 32), 1e7), "Q4_0", "too large"),
        (torch.full((2, 256), 1e30), "Q4_K", "too large"),
    ],
)
def test_bad_weights_are_refused(weights, ggml_type, message):
    with pytest.raises(ValueError, match=message):
        quantize(weights, ggml_type)
