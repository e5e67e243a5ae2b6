from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.model.variants import MODELS, TOKENS, load_quickly
from tritonkern.runtime.errors import TooLargeError, UnsupportedError
from tritonkern.timing.synthetic import write_gguf

PROMPT = TOKENS[:9]


@pytest.fixture
def model(device, references):
    return load_quickly(MODELS["nemotron-h-tiny"](), device, context=32)


def test_greedy_tokens_are_the_likeliest(model):
    result = model.generate(PROMPT, 8)
    assert (len(result.tokens), result.finish_reason, result.prompt_tokens) == (8, "length", 9)
    assert result.time_to_first_token > 0
    assert result.tokens_per_second > 0
    logits = model.logits(PROMPT + result.tokens)[8:-1].cpu()
    assert (logits[range(8), result.tokens] > logits.amax(1) - 0.1).all()


def test_requests_do_not_affect_each_other(model):
    with torch.inference_mode():
        first = model.generate(PROMPT, 4).tokens
    with ThreadPoolExecutor(2) as pool:
        later = list(pool.map(lambda prompt: model.generate(prompt, 4).tokens, [TOKENS[20:40], PROMPT, PROMPT]))
    assert later[0] != first == later[1] == later[2]


def test_a_stop_token_ends_the_reply_and_is_left_out(model):
    tokens = model.generate(PROMPT, 6).tokens
    seen = []
    result = model.generate(PROMPT, 6, stop_tokens={tokens[3]}, on_token=lambda *pair: seen.append(pair))
    assert (result.tokens, result.finish_reason) == (tokens[: tokens.index(tokens[3])], "stop")
    assert [token for token, _ in seen] == result.tokens
    model.tokenizer.stop_tokens = {tokens[0]}
    assert model.generate(PROMPT, 6).tokens == []


def test_limits(model):
    assert model.generate(PROMPT, 0).tokens == []
    result = model.generate(TOKENS[:30], 10**9)
    assert (len(result.tokens), result.finish_reason) == (3, "context")
    for call in (model.generate, model.logits):
        with pytest.raises(TooLargeError, match="33 tokens do not fit the context of 32"):
            call(TOKENS[:33])
    assert model.logits([]).shape == (0, 1000)


def test_logits_that_do_not_fit(model, monkeypatch):
    monkeypatch.setattr("tritonkern.model.model.free_bytes", lambda device: 1000)
    with pytest.raises(TooLargeError, match="logits of 9 tokens"):
        model.logits(PROMPT)


def test_text_and_messages(model):
    pieces = []
    result = model.generate("hi", 3, on_token=lambda _, text: pieces.append(text))
    assert result.tokens == model.generate([104, 105], 3).tokens
    assert result.text == model.tokenizer.decode(result.tokens) == "".join(pieces)
    chat = model.generate([{"role": "user", "content": "hi"}], 3)
    assert chat.tokens == model.generate("user: hi<|endoftext|>assistant: ", 3).tokens


def test_a_file_with_no_tokenizer(device, references, tmp_path):
    file = MODELS["nemotron-h-tiny"]()
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer.")}
    write_gguf(replace(file, metadata=metadata), tmp_path / "bare.gguf")
    model = load_quickly(tmp_path / "bare.gguf", device)
    result = model.generate(torch.tensor(PROMPT), 2)
    assert (result.tokens, result.text) == (load_quickly(file, device).generate(PROMPT, 2).tokens, None)
    with pytest.raises(UnsupportedError, match="no tokenizer"):
        model.generate("hi")


def test_a_seed_fixes_the_sample(model):
    first, again, other = (model.generate(PROMPT, 5, 1.0, top_p=0.9, seed=seed).tokens for seed in (1, 1, 2))
    assert first == again != other


def test_bad_requests(model):
    for prompt, error, message in [
        ([], ValueError, "empty"),
        ([1, 1000], ValueError, "token id 1000"),
        ([-1], ValueError, "token id -1"),
        ([1.5], TypeError, "integers"),
        (torch.ones(1, 3, dtype=torch.int64), TypeError, "flat"),
        (None, TypeError, "integers"),
    ]:
        with pytest.raises(error, match=message):
            model.generate(prompt)
    with pytest.raises(ValueError, match="max_tokens is -1"):
        model.generate(PROMPT, -1)
