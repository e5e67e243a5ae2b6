"""A model that writes what a test tells it to, on an engine that keeps the real one's contract and has no weights."""

from types import SimpleNamespace

import numpy as np
import torch
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from tritonkern.engine.request import EngineStats, Logprob, Output
from tritonkern.model.model import Model
from tritonkern.runtime.errors import TooLargeError
from tritonkern.text.tokenizer import Tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Ids 0 to 255 are the bytes. A model's output matrix has PADDING rows more than its tokenizer has tokens.
END, START, PADDING = 256, 257, 40


def vocabulary(template=CHATML, added=(), controls=(), words=()):
    """A file's tokenizer keys. `added` and `controls` are special tokens; `words` are bytes that no prompt uses."""
    spell = bytes_to_unicode()
    groups = [
        (TokenType.NORMAL, [spell[byte] for byte in range(256)]),
        (TokenType.CONTROL, ["<|im_end|>", "<|im_start|>", *controls]),
        (TokenType.USER_DEFINED, added),
        (TokenType.NORMAL, ["".join(map(spell.get, word)) for word in words]),
    ]
    keys = {"model": "gpt2", "pre": "gpt-2", "merges": [], "eos_token_id": END}
    keys["tokens"] = [token for _, tokens in groups for token in tokens]
    keys["token_type"] = [int(kind) for kind, tokens in groups for _ in tokens]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


def scripted_model(script, metadata=None, **settings):
    """`script` is a reply, or a function from a request to one. `settings` go to `ScriptedEngine`.

    A reply is a text, or a list of texts, token ids and an exception to fail with. The end token follows it.
    """
    metadata = metadata or vocabulary()
    tokenizer = Tokenizer(metadata)

    def tokens_for(request):
        reply = script(request) if callable(script) else script
        parts = [reply] if isinstance(reply, str) else reply
        return [token for part in parts for token in (tokenizer.encode(part) if isinstance(part, str) else [part])]

    engine = ScriptedEngine(tokens_for, len(metadata["tokenizer.ggml.tokens"]) + PADDING, **settings)
    return Model("scripted", engine, tokenizer, metadata)


def allowed_tokens(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


class ScriptedEngine:
    """A step gives each of the first `slots` requests `group` tokens, as accepted drafts would.

    A scripted token that the request's grammar forbids fails the request with `Forbidden`. The logit of token v after
    position p is p + v. `added` and `aborted` list the requests, and `widest` is the most that ran in one step.
    """

    class Forbidden(Exception):
        pass

    def __init__(self, tokens_for, vocabulary, group=1, slots=4, context=4096, lookup=False):
        cpu, drafting = torch.device("cpu"), SimpleNamespace(note="no head", drafts=0, file=None, lookup=lookup)
        self.plan = SimpleNamespace(context=context, slots=slots, device=cpu, devices=[cpu], drafting=drafting)
        self.decoder = SimpleNamespace(vocabulary=vocabulary, head=None)
        self.tokens_for, self.group = tokens_for, group
        self.added, self.aborted, self.widest = [], [], 0
        self._written, self._scripts = {}, {}

    @property
    def busy(self):
        return bool(self._written)

    def stats(self):
        running = list(self._written)[: self.plan.slots]
        used = sum(len(request.prompt) + self._written[request] for request in running)
        return EngineStats(len(running), len(self._written) - len(running), used, self.plan.context)

    def check(self, request):
        if not request.prompt:
            raise ValueError("the prompt is empty; it needs at least one token")
        for token in min(request.prompt), max(request.prompt):
            if not 0 <= token < self.decoder.vocabulary:
                raise ValueError(f"token id {token} is outside the vocabulary of {self.decoder.vocabulary:,}")
        if len(request.prompt) > self.plan.context:
            raise TooLargeError(f"{len(request.prompt):,} tokens do not fit the context of {self.plan.context:,}")

    def add(self, request):
        self.check(request)
        self.added.append(request)
        self._written[request] = 0

    def abort(self, request):
        if request in self._written:
            self.aborted.append(request)
            self._remove(request)

    def step(self):
        outputs = [Output(request) for request in list(self._written)[: self.plan.slots]]
        self.widest = max(self.widest, len(outputs))
        for output in outputs:
            try:
                output.finish_reason = self._extend(output.request, output)
            except Exception as error:
                output.finish_reason, output.error = "error", error
            if output.finish_reason:
                self._remove(output.request)
        return outputs

    def _remove(self, request):
        del self._written[request]
        self._scripts.pop(request, None)

    def _extend(self, request, output):
        """Returns the finish reason, if any."""
        if request not in self._scripts:
            self._scripts[request] = self.tokens_for(request)
            self._read_prompt(request, output)
        script, room = self._scripts[request], self.plan.context - len(request.prompt) + 1
        for _ in range(self.group):
            if (count := self._written[request]) == request.max_tokens:
                break
            token = script[count] if count < len(script) else END
            if isinstance(token, Exception):
                raise token
            if request.constraint:
                masks = np.zeros((1, -(-self.decoder.vocabulary // 32)), np.int32)
                request.constraint.fill_masks(masks, [])
                if token not in allowed_tokens(masks[0]):
                    raise self.Forbidden(f"token {count} of the script, {token}")
            if token in request.stop_tokens:
                output.stop_token = token
                return "stop"
            output.tokens.append(token)
            self._written[request] += 1
            if request.logprobs is not None:
                output.logprobs.append(_logprob(token, request.logprobs))
            if request.constraint and request.constraint.advance(token):
                return "stop"
            if count + 1 == room < request.max_tokens:
                return "context"
        return "length" if self._written[request] == request.max_tokens else None

    def _read_prompt(self, request, output):
        if request.prompt_logprobs is not None:
            output.prompt_logprobs = [_logprob(token, request.prompt_logprobs) for token in request.prompt[1:]]
        if request.on_logits:
            logits = torch.arange(len(request.prompt))[:, None] + torch.arange(float(self.decoder.vocabulary))
            for first in range(0, len(logits), 4):
                request.on_logits(first, logits[first : first + 4])


def _logprob(token, count):
    """The token is the likeliest, and its successors follow."""
    return Logprob(token, -0.5, [(token + rank, -0.5 - rank) for rank in range(count)])
