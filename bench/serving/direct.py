"""The engine called directly, with the requests that the server would give it: no HTTP, no threads and no text."""

import time
from collections.abc import Sequence
from contextlib import suppress

from bench.serving.workloads import Answer, Client
from tritonkern.engine.request import Request
from tritonkern.model.model import Model


class Direct:
    def __init__(self, model: Model) -> None:
        self._engine, self.vocabulary = model.engine, model.vocabulary

    def run(self, clients: Sequence[Client]) -> list[Answer]:
        answers: list[Answer] = []
        running: dict[Request, tuple[Client, Answer]] = {}

        def proceed(client: Client, last: Answer | None) -> None:
            with suppress(StopIteration):
                ask = client.send(last) if last else next(client)
                answers.append(Answer(ask, time.perf_counter()))
                request = Request(ask.prompt, ask.max_tokens, cache_prompt=True, share_passes=True)
                running[request] = client, answers[-1]
                self._engine.add(request)

        for client in clients:
            proceed(client, None)
        while self._engine.busy:
            outputs, now = self._engine.step(), time.perf_counter()
            for output in outputs:
                client, answer = running[output.request]
                answer.ids += output.tokens
                answer.cached = output.cached_tokens or answer.cached
                if answer.first is None and output.tokens:
                    answer.first = now
                if output.finish_reason:
                    answer.ended, answer.generated = now, len(answer.ids)
                    answer.error = repr(output.error) if output.error else None
                    proceed(client, answer)
        return answers
