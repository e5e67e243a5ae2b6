import pytest
import torch

from tritonkern.model.sampling import Sampling

CHANCES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 1e-60}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
    ],
)
def test_distribution(device, options, weights):
    logits = (CHANCES.log() + 30).to(device).expand(40000, -1)
    chosen = Sampling(**{"temperature": 1.0, **options}).choose(logits, torch.Generator(device).manual_seed(0))
    seen, expected = chosen.bincount(minlength=5).cpu() / len(chosen), torch.as_tensor(weights).float()
    assert torch.equal(seen > 0, expected > 0)
    assert (seen - expected / expected.sum()).abs().max() < 0.01


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0), Sampling(1.0, 10, 0.9, 0.1)])
def test_broken_logits_give_a_token_in_the_vocabulary(device, value, sampling):
    assert 0 <= sampling.choose(torch.full((1, 1000), value, device=device), torch.Generator(device)) < 1000


@pytest.mark.parametrize(
    ("name", "value"), [("temperature", -1), ("temperature", torch.nan), ("top_k", -1), ("top_p", 0), ("min_p", 2)]
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"{name} is"):
        Sampling(**{name: value})
