"""Fetch a model that is named as OWNER/REPO:QUANT or OWNER/REPO:FILE from Hugging Face."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from tritonkern.runtime.errors import ModelFileError

HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+):(.+)")
PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# How long the hub may stay silent before a download starts: with a model in the cache, and with none.
CACHED_TIMEOUT_SECONDS, TIMEOUT_SECONDS = 3, 15


def locate(name: str | os.PathLike[str]) -> Path:
    """The path of a model's first file. A name that is no local file but has the hub's form is downloaded, once."""
    if os.path.lexists(name):
        return Path(name)
    if not (named := HUB_NAME.fullmatch(os.fspath(name))):
        return Path(os.path.expanduser(name))
    repo, wanted = named.groups()
    cached = _cached_models(repo)
    matches = _matches(wanted, cached)
    try:
        return _download(repo, wanted, CACHED_TIMEOUT_SECONDS if matches else TIMEOUT_SECONDS)
    except ModelFileError:
        raise
    except Exception as error:  # the hub's HTTP library, and with it the type of a network error, varies by version
        if matches:
            return cached[_choose(f"the cache of {repo}", wanted, cached)]
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelFileError(
            f"{repo}:{wanted} is not cached, and fetching it from Hugging Face failed: {cause}"
        ) from error


def _model_of(file: str) -> str:
    """A file's name without its ending or part number."""
    part = PART_NAME.fullmatch(file)
    return part[1] if part else file.removesuffix(".gguf")


def _parts_by_model(files: Iterable[str]) -> dict[str, list[str]]:
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf"):
            models.setdefault(_model_of(file), []).append(file)
    return models


def _matches(wanted: str, models: Iterable[str]) -> list[str]:
    """`Q8_0` names `UD-Q8_0`, which is another recipe, only where there is no plain one."""
    if _model_of(wanted) in models:
        return [_model_of(wanted)]
    quant = re.compile(rf"(?!(?:.*/)?(?:mmproj|mtp)-)(?:.*?[-._/])??(UD[-._])?{re.escape(wanted)}", re.IGNORECASE)
    found = [match for model in sorted(models) if (match := quant.fullmatch(model))]
    return [match[0] for match in found if not match[1]] or [match[0] for match in found]


def _choose(where: str, wanted: str, models: Iterable[str]) -> str:
    if len(matches := _matches(wanted, models)) != 1:
        listed = ", ".join(f"{model}.gguf" for model in matches or sorted(models)) or "no GGUF file"
        raise ModelFileError(f"{where} has {len(matches)} models that match {wanted!r}; it has {listed}")
    return matches[0]


def _download(repo: str, wanted: str, timeout: float) -> Path:
    import huggingface_hub as hub

    info = hub.model_info(repo, timeout=timeout)
    models = _parts_by_model(file.rfilename for file in info.siblings or ())
    paths = []
    for file in models[_choose(repo, wanted, models)]:
        if not isinstance(path := hub.try_to_load_from_cache(repo, file, revision=info.sha), str):
            hub.get_hf_file_metadata(hub.hf_hub_url(repo, file), timeout=timeout)  # a download retries for minutes
            path = hub.hf_hub_download(repo, file)
        paths.append(path)
    return Path(paths[0])


def _cached_models(repo: str) -> dict[str, Path]:
    """The first part of each whole model, in its newest snapshot. Each holds only what was fetched at its commit."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    main = [ref.read_text().strip() for ref in folder.glob("refs/main")]
    models = {}
    for snapshot in sorted(folder.glob("snapshots/*"), key=lambda path: (path.name in main, path.stat().st_mtime_ns)):
        files = (file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())
        for model, parts in _parts_by_model(files).items():
            if not (part := PART_NAME.fullmatch(parts[0])) or len(parts) >= int(part[2]):
                models[model] = snapshot / parts[0]
    return models
