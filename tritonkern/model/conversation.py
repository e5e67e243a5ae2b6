"""A chat with a model, which reuses the cache of its earlier turns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tritonkern.engine.generation import Generation, Options
from tritonkern.engine.prefix import Prefix, shared_length
from tritonkern.engine.runner import Runner
from tritonkern.model.streaming import OnToken, without_index
from tritonkern.text.messages import Message

if TYPE_CHECKING:
    from tritonkern.model.model import Model


class Conversation:
    """A chat that keeps the model's state between turns. `messages` is its history, and may be edited.

    Any other use of the model in between is safe: the next turn then prefills the whole history again.
    """

    def __init__(self, model: "Model", system: str | None, variables: Mapping[str, Any]) -> None:
        self.model, self.variables, self._tokenizer = model, variables, model._text_tokenizer()
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._prefix = Prefix()

    def send(
        self,
        text: str,
        max_tokens: int = 1024,
        temperature: float = 0.0,
        *,
        on_token: OnToken | None = None,
        **options: Any,
    ) -> Generation:
        """Add the user's message and the model's reply, with the arguments of `generate`. An error adds neither."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        settings, prefix = Options(temperature, max_tokens=max_tokens, **options), self._prefix
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = self._tokenizer.encode_chat(messages, **self.variables)
        # A template may rewrite the end of this prompt once the turn is history. A made-up next turn shows from where.
        later = [*messages, {"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]
        lasting = shared_length(prompt, self._tokenizer.encode_chat(later, **self.variables))

        def prefill(runner: Runner, tokens: Tensor, slot: int) -> Tensor:
            return prefix.prefill(runner, tokens, prompt, lasting)

        with self.model._turn:
            prefix.reused = 0
            (result,) = self.model._generate([prompt], settings, without_index(on_token), prefill)
            if max_tokens:
                prefix.extend(self.model.runner, prompt + result.tokens)
        self.messages += [messages[-1], {"role": "assistant", "content": result.text}]
        return replace(result, cached_tokens=prefix.reused)
