from dataclasses import replace

import pytest

from tests.models import load_quickly, resized
from tritonkern.runtime.errors import TooLargeError

pytestmark = pytest.mark.usefixtures("references")
KEEPING = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
# Like Qwen's: a reply starts with a mark that the history leaves out, along with the thoughts after it.
REWRITING = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content[2:] if m.role[0] == 'a' else m.content }};{% endfor %}a:<t>"
)
OPTIONS = {"max_tokens": 4, "stop_tokens": (), "temperature": 1.0, "seed": 2}


def chatting(device, template, preset="qwen-tiny", **options):
    """Its tokens are the printable characters, so that a reply is encoded again as it was written."""
    file = resized(
        preset, pattern="D*" if preset == "qwen-tiny" else "*", vocabulary=94, keys={"full_attention_interval": 2}
    )
    tokens = {"tokens": [chr(33 + index) for index in range(94)], "token_type": [1] * 94, "merges": []}
    metadata = {key: value for key, value in file.metadata.items() if not key.endswith("_token_id")}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in tokens.items()} | {
        "tokenizer.chat_template": template
    }
    model = load_quickly(
        replace(file, metadata=metadata), device, **{"mtp": preset == "qwen-tiny", "context": 128, **options}
    )
    model.engine.lookahead = 1
    return model


def assert_like_fresh_requests(model, messages, results):
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, result in zip(turns, results, strict=True):
        assert result.text == messages[index]["content"]
        assert result.tokens == model.generate(messages[:index], **OPTIONS).tokens


@pytest.mark.parametrize(
    ("preset", "template", "read"),
    [
        ("qwen-tiny", KEEPING, "?;u:again;a:"),
        ("qwen-tiny", REWRITING, "??;u:again;a:<t>"),
        ("qwen3-tiny", REWRITING, "??;u:again;a:<t>"),
    ],
)
def test_only_new_tokens_are_read(device, preset, template, read):
    """`read` is what each later turn must read; a question mark stands for a token of the reply before it."""
    model = chatting(device, template, preset)
    conversation = model.conversation("brief")
    results = [conversation.send(text, **OPTIONS) for text in ("hello", "again", "again")]
    assert results[0].cached_tokens == 0
    assert [result.prompt_tokens - result.cached_tokens for result in results[1:]] == [len(read)] * 2
    assert_like_fresh_requests(model, conversation.messages, results)


def test_other_uses_of_the_model_evict_nothing(device):
    model = chatting(device, KEEPING, context=1024)
    first, second = model.conversation(), model.conversation()
    results = [first.send("one", **OPTIONS)]
    second.send("two", **OPTIONS)
    results.append(first.send("three", **OPTIONS))
    model.logits([1, 2, 3])
    results.append(first.send("four", **OPTIONS))
    assert [result.prompt_tokens - result.cached_tokens for result in results[1:]] == [
        len("?;u:three;a:"),
        len("?;u:four;a:"),
    ]
    assert_like_fresh_requests(model, first.messages, results)


def test_an_edited_history(device):
    model = chatting(device, REWRITING)
    conversation = model.conversation()
    conversation.send("hello", **OPTIONS)
    conversation.messages[0] = {"role": "user", "content": "help"}
    result = conversation.send("again", **OPTIONS)
    assert (result.cached_tokens, result.tokens) == (0, model.generate(conversation.messages[:3], **OPTIONS).tokens)


def test_a_failed_turn_is_dropped(device):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = chatting(device, KEEPING)
    conversation = model.conversation()
    results = [conversation.send("hello", **OPTIONS)]
    with pytest.raises(TooLargeError):
        conversation.send("x" * 200)
    with pytest.raises(KeyboardInterrupt):
        conversation.send("again", on_token=interrupt, **OPTIONS)
    results.append(conversation.send("again", **OPTIONS))
    assert results[1].cached_tokens >= results[1].prompt_tokens - 1
    assert_like_fresh_requests(model, conversation.messages, results)
