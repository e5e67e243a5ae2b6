"""What a trusted device made of a model, pinned to the model's digest, and the distance of other logits from it."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from tritonkern.files.model_file import ModelFile
from tritonkern.runtime.stored import StoredFormat, typed

BASELINE = StoredFormat("tritonkern check baseline", 1, "make it again with `tritonkern check MODEL --save-baseline`")
LIKELIEST = 32


def model_digest(file: ModelFile) -> str:
    """SHA-256 of the architecture's keys and of the tensors, so renaming or splitting the file changes nothing."""
    keys = sorted((key, value) for key, value in file.metadata.items() if key.startswith(f"{file.architecture}."))
    digest = hashlib.sha256(repr(keys).encode())
    for name, info in tqdm(sorted(file.tensors.items()), "Hashing the model", leave=False, disable=None):
        digest.update(f"{name} {int(info.ggml_type)} {list(info.shape)}".encode())
        digest.update(file.read(name, "cpu").contiguous().numpy().data)
    return digest.hexdigest()


class Predictions(NamedTuple):
    """After each of `tokens`: the likeliest `ids` [T, k], best first, and their float64 `log_probabilities`."""

    tokens: list[int]
    ids: Tensor
    log_probabilities: Tensor

    @classmethod
    def of(cls, tokens: list[int], logits: Tensor) -> "Predictions":
        values, ids = logits.double().log_softmax(1).topk(min(LIKELIEST, logits.shape[1]))
        return cls(tokens, ids.cpu(), values.cpu())

    def divergence(self, logits: Tensor) -> float:
        """The mean of KL(these || logits) in nats. All the other tokens count as one, so it is a lower bound."""

        def with_rest(logs: Tensor) -> Tensor:
            return torch.cat([logs, (1 - logs.exp().sum(1, keepdim=True)).clamp(min=1e-9).log()], 1)

        own = with_rest(self.log_probabilities)
        other = with_rest(logits.double().log_softmax(1).gather(1, self.ids.to(logits.device)).cpu())
        return float((own.exp() * (own - other)).sum(1).mean())

    def agreement(self, logits: Tensor) -> float:
        return float((logits.argmax(1).cpu() == self.ids[:, 0]).double().mean())


class Baseline(NamedTuple):
    """`answered` says, for each question that was asked, whether the reply was right."""

    digest: str
    made_on: str
    predictions: Predictions
    answered: dict[str, bool]

    def write(self, path: Path) -> None:
        tokens, ids, logs = self.predictions
        predictions = {"tokens": tokens, "ids": ids.tolist(), "log_probabilities": logs.tolist()}
        BASELINE.write(path, {**self._asdict(), "predictions": predictions})

    @classmethod
    def read(cls, path: Path, file: ModelFile) -> "Baseline":
        """Raises ValueError if the baseline is of another model than `file`."""

        def parse(fields: dict[str, Any]) -> "Baseline":
            stored = fields["predictions"]
            tokens = [typed(token, int) for token in stored["tokens"]]
            ids = torch.tensor([[typed(each, int) for each in row] for row in stored["ids"]])
            logs = torch.tensor(stored["log_probabilities"], dtype=torch.float64)
            if ids.shape != logs.shape or len(ids) != len(tokens) or not ids.numel() or not (logs <= 0).all():
                raise ValueError("its predictions do not fit its tokens")
            answered = {name: typed(right, bool) for name, right in typed(fields["answered"], dict).items()}
            digest, made_on = typed(fields["digest"], str), typed(fields["made_on"], str)
            return cls(digest, made_on, Predictions(tokens, ids, logs), answered)

        baseline = BASELINE.read(path, parse)
        if baseline.digest != (digest := model_digest(file)):
            raise ValueError(f"{path} is of the model {baseline.digest:.12}, but {file.name} is {digest:.12}")
        return baseline
