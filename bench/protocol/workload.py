"""The frozen workload. The spec pins the manifest, and the manifest pins the token ids and the model files."""

import glob
import hashlib
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt

from bench.protocol import ROOT, writing
from bench.protocol.spec import ModelSpec, PromptSpec, Recipe, Record, read_spec

PIN = re.compile(r"""^([ \t]*["']?manifest_sha256["']?[ \t]*=[ \t]*["'])\w*(["'])""", re.MULTILINE)
MANIFEST = writing.json_kind("manifest", lambda fields: fields.keys() == {"format", "models"})
MAKE_MODEL = """import json, sys
from tritonkern.synthetic.model import synthetic_model, write_gguf
write_gguf(synthetic_model(**json.loads(sys.argv[1])), sys.argv[2])"""


class FrozenCase(Record):
    source: PromptSpec
    tokens: list[NonNegativeInt]
    stop_tokens: list[NonNegativeInt]


class FrozenModel(Record):
    """`files` maps a file's name, without its folder, to its SHA-256. A synthetic model has a recipe instead."""

    synthetic: Recipe | None
    files: dict[str, str]
    cases: dict[str, FrozenCase]


class Manifest(Record):
    format: Literal[1]
    models: dict[str, FrozenModel]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify(path: Path, pinned: str) -> None:
    if (found := sha256(path)) != pinned.lower():
        raise ValueError(f"{path} has SHA-256 {found}, but {pinned} is pinned")


def read_manifest(path: Path, pinned: str) -> Manifest:
    verify(path, pinned)
    return Manifest.read(path, json.loads)


def locate(folder: Path, path: str) -> Path:
    return folder / os.path.expanduser(path)


def shards(first: Path) -> list[Path]:
    """Every file of a GGUF model, which may be split."""
    split = re.fullmatch(r"(.*)-00001(-of-\d{5}\.gguf)", first.name)
    others = first.parent.glob(f"{glob.escape(split[1])}-{'[0-9]' * 5}{split[2]}") if split else ()
    return sorted({first, *others})


def pin_files(name: str, model: ModelSpec, frozen: FrozenModel, folder: Path, scratch: Path) -> dict[str, str]:
    """The path and SHA-256 of each file of a model, the first shard first. A synthetic one is made in `scratch`."""
    if model.synthetic:
        path = scratch / f"{name}.gguf"
        command = [sys.executable, "-c", MAKE_MODEL, model.synthetic.model_dump_json(), str(path)]
        if (made := subprocess.run(command, cwd=ROOT, capture_output=True, text=True)).returncode:
            cause = made.stderr.strip().rpartition("\n")[2] or f"exit status {made.returncode}"
            raise ValueError(f"models.{name} could not be made: {cause}")
        return {str(path): sha256(path)}
    paths = shards(locate(folder, str(model.path)))
    if (names := [path.name for path in paths]) != list(frozen.files):
        raise ValueError(f"models.{name} has the files {names}, but the manifest pins {list(frozen.files)}")
    for path in paths:
        verify(path, frozen.files[path.name])
    return {str(path): frozen.files[path.name] for path in paths}


def _freeze_model(model: ModelSpec, cases: dict[str, PromptSpec], folder: Path) -> FrozenModel:
    from tritonkern.files.model_file import open_model
    from tritonkern.synthetic.model import synthetic_model
    from tritonkern.text.tokenizer import Tokenizer

    paths = shards(locate(folder, model.path)) if model.path else []
    file = synthetic_model(**model.synthetic.model_dump()) if model.synthetic else open_model(paths[0])
    tokenizer, frozen = Tokenizer(file.metadata), {}
    for name, case in cases.items():
        if case.random:
            # Python promises the same sequence from `random()` in every version.
            draw, vocabulary = random.Random(name).random, len(file.metadata["tokenizer.ggml.tokens"])
            tokens = [int(draw() * vocabulary) for _ in range(case.random)]
        elif case.text:
            tokens = tokenizer.encode(case.text)
        else:
            tokens = tokenizer.encode_chat([{"role": "user", "content": case.chat}])
        stop_tokens = sorted(tokenizer.stop_tokens) if case.stop else []
        frozen[name] = FrozenCase(source=case, tokens=tokens, stop_tokens=stop_tokens)
    return FrozenModel(synthetic=model.synthetic, files={path.name: sha256(path) for path in paths}, cases=frozen)


def _pinned(spec_path: Path, digest: str) -> bytes:
    text, count = PIN.subn(rf"\g<1>{digest}\2", spec_path.read_bytes().decode())
    if count != 1:
        raise ValueError(f'{spec_path} needs exactly one line of the form manifest_sha256 = ""')
    return text.encode()


def freeze(spec_path: Path) -> Path:
    """Write the manifest that the spec names, and put its digest into the spec. A failed write changes neither."""
    spec, folder = read_spec(spec_path), spec_path.parent
    path = locate(folder, spec.manifest)
    _pinned(spec_path, "")  # raises now, before the models are hashed
    with (
        writing.writing(spec_path, writing.ANY_FILE) as new_spec,
        writing.writing(path, MANIFEST, [spec_path]) as manifest,
    ):
        models = {name: _freeze_model(model, spec.cases, folder) for name, model in spec.models.items()}
        # With no line end in it, git cannot change its bytes on checkout.
        manifest.write_bytes(Manifest(format=1, models=models).model_dump_json().encode())
        new_spec.write_bytes(_pinned(spec_path, sha256(manifest)))
    return path
