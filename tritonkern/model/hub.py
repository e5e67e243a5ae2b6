"""Fetch a model that is named as OWNER/REPO:QUANT or OWNER/REPO:FILE from Hugging Face."""

import os
import re
from pathlib import Path

from tritonkern.runtime.errors import ModelFileError

HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+):(.+)")
PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")


def _model_of(file: str) -> str:
    """A file's name without its ending or part number."""
    part = PART_NAME.fullmatch(file)
    return part[1] if part else file.removesuffix(".gguf")


def _files_of(repo: str, wanted: str, files: list[str]) -> list[str]:
    """All the parts of the one model that `wanted` names."""
    models = sorted({_model_of(file) for file in files if file.endswith(".gguf")})
    quant = re.compile(rf"(?!(.*/)?(mmproj|mtp)-).*[-._]{re.escape(wanted)}", re.IGNORECASE)
    matches = [_model_of(wanted)] if _model_of(wanted) in models else list(filter(quant.fullmatch, models))
    if len(matches) != 1:
        listed = ", ".join(f"{model}.gguf" for model in matches or models) or "no GGUF file"
        raise ModelFileError(f"{repo} has {len(matches)} models that match {wanted!r}; it has {listed}")
    return sorted(file for file in files if file.endswith(".gguf") and _model_of(file) == matches[0])


def locate(name: str | os.PathLike[str]) -> Path:
    """The path of a model's first file. A name that is no local file but has the hub's form is downloaded, once."""
    named = HUB_NAME.fullmatch(os.fspath(name))
    if named is None or os.path.lexists(name):
        return Path(name)
    import huggingface_hub as hub

    repo, wanted = named.groups()
    try:
        files = hub.list_repo_files(repo)
    except Exception as error:  # the hub's HTTP library, and with it the type of a network error, varies by version
        try:
            cached = Path(hub.snapshot_download(repo, local_files_only=True))
        except OSError:
            raise ModelFileError(f"cannot list {repo} on Hugging Face: {str(error).splitlines()[0]}") from error
        return cached / _files_of(repo, wanted, [str(file.relative_to(cached)) for file in cached.rglob("*")])[0]
    paths = [hub.hf_hub_download(repo, file) for file in _files_of(repo, wanted, files)]
    return Path(paths[0])
