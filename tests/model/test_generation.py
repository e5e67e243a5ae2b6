from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf.vocab import bytes_to_unicode

from tests.models import MODELS, TOKENS, edited, load_quickly, smallest_qwen
from tritonkern.model.rounds import Drafter
from tritonkern.ref.quant import dequantize
from tritonkern.runtime.errors import NotFiniteError, TooLargeError, UnsupportedError
from tritonkern.synthetic.model import write_gguf
from tritonkern.text.tokenizer import Tokenizer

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


def test_logits_that_do_not_fit(model, host_memory):
    if model.device.type != "cpu":
        pytest.skip("the memory that is set is the host's")
    host_memory(1 << 10)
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


def test_tensors_and_numpy_scalars_act_as_their_numbers(model):
    tokens = model.generate(PROMPT, 6).tokens
    for stop_tokens in [torch.tensor(tokens[2])], torch.tensor([tokens[2]]), np.array(tokens[2:3]), iter(tokens[2:3]):
        result = model.generate(PROMPT, np.int64(6), stop_tokens=stop_tokens)
        assert (result.tokens, result.finish_reason) == (tokens[: tokens.index(tokens[2])], "stop")
    sampled = model.generate(PROMPT, 4, torch.tensor(0.5), top_k=np.int32(9), seed=torch.tensor(3))
    assert sampled.tokens == model.generate(PROMPT, 4, 0.5, top_k=9, seed=3).tokens


def test_a_wrong_type_is_named(model):
    wrong = {
        "prompt": [b"hi", bytearray(b"hi"), {"role": "user", "content": "hi"}, ["hi"], 7],
        "stop_tokens": [["\n"], "\n", b"\n", 5, [1.0], [[1]]],
        "temperature": [None, "0.7"],
        "max_tokens": [None, 1.5],
        "top_k": [None, 0.5],
        "top_p": [None],
        "min_p": ["0"],
        "seed": ["1", 1.5],
        "draft_length": ["2"],
        "drafter": [Drafter],
        "on_token": ["print"],
    }
    for name, values in wrong.items():
        for value in values:
            with pytest.raises(TypeError, match=f"^{name} must be"):
                model.generate(**{"prompt": PROMPT, name: value})
    with pytest.raises(TypeError, match="prompts must be a list of prompts, not bytes"):
        model.generate_batch(b"hi")


def spoiled(file, name, index=1):
    """`file`, with one NaN in a float32 tensor."""
    values = file.read(name, "cpu").clone()
    values.view(torch.float32).view(-1)[index] = torch.nan
    return edited(file, add={name: (file.tensors[name].ggml_type, file.tensors[name].shape, values)})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("blk.1.attn_norm.weight", {}),
        ("blk.1.attn_k_norm.weight", {"kv_cache": "q8_0"}),
        ("blk.0.ffn_gate_inp_shexp.weight", {}),
    ],
)
def test_logits_that_are_not_finite_are_an_error(device, name, options):
    model = load_quickly(spoiled(smallest_qwen(), name), device, mtp=False, context=16, **options)
    with pytest.raises(NotFiniteError, match="not finite at token 1 of the reply to prompt 0"):
        model.generate([1, 2, 3], 4)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_reply_keeps_its_tokens_up_to_broken_logits(device, references, temperature):
    """The embedding of the reply's third token is NaN, so the next request is sound."""
    file = smallest_qwen()
    table = dequantize(file.read("token_embd.weight", "cpu"), file.tensors["token_embd.weight"].ggml_type)

    def loaded():
        weight = Type.F32, tuple(table.shape), table.view(torch.uint8)
        return load_quickly(edited(file, add={"token_embd.weight": weight}), device, mtp=True, context=16)

    options = {"temperature": temperature, "seed": 0, "stop_tokens": (), "draft_length": 2}
    tokens = loaded().generate([1, 2], 6, **options).tokens
    table[tokens[2]] = torch.nan
    model, seen, sound = loaded(), [], tokens[: tokens.index(tokens[2]) + 1]
    with pytest.raises(NotFiniteError, match=f"at token {len(sound) + 1} of"):
        model.generate([1, 2], 6, on_token=lambda token, _: seen.append(token), **options)
    assert seen == sound == model.generate([1, 2], len(sound), **options).tokens


def test_a_broken_head_changes_no_token(device, references):
    file = smallest_qwen()
    model = load_quickly(spoiled(file, "blk.2.nextn.enorm.weight"), device, mtp=True, mtp_p_min=0.1, context=16)
    result = model.generate([1, 2], 6, draft_length=2)
    assert result.tokens == load_quickly(file, device, mtp=False, context=16).generate([1, 2], 6).tokens
    assert result.drafts_made == 0


def test_the_stream_of_a_reply_that_ends_inside_a_character(model):
    sampling = {"temperature": 100.0, "seed": 0}
    tokens, spellings = model.generate(PROMPT, 4, **sampling).tokens, [f"t{index}" for index in range(1000)]
    for token, resolve_names in zip(tokens, [b"a\xe2", b"\x82", b"\xac\xe2", b"b"], strict=True):
        spellings[token] = "".join(map(bytes_to_unicode().get, resolve_names))
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": spellings, "merges": []}
    model.tokenizer = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for options in {"max_tokens": 3}, {"stop_tokens": tokens[3:]}:
        seen = []
        result = model.generate(PROMPT, on_token=lambda *pair, seen=seen: seen.append(pair), **sampling, **options)
        assert seen == list(zip(tokens, ["a", "", "€\ufffd"], strict=False))
        assert result.text == "a€\ufffd"
