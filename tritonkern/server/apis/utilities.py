"""The routes that generate nothing: the model's description, and llama-server's tokenizer routes."""

from contextlib import suppress

from pydantic import StrictInt

from tritonkern.server.apis.chat import ChatCompletions
from tritonkern.server.apis.fields import Fields, Items
from tritonkern.server.apis.openai_shapes import FINGERPRINT
from tritonkern.server.service import Service
from tritonkern.server.wire import Json
from tritonkern.text.escaping import unescape


class TokenizeRequest(Fields):
    content: str = ""
    add_special: bool = False
    with_pieces: bool = False


class DetokenizeRequest(Fields):
    tokens: Items[StrictInt]


def describe_model(service: Service) -> Json:
    model = service.model
    return {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "tritonkern",
        "max_model_len": model.context,
        "meta": {"n_ctx": model.context, "n_vocab": model.vocabulary},
    }


def list_models(service: Service) -> Json:
    return {"object": "list", "data": [describe_model(service)]}


def props(service: Service) -> Json:
    model, template = service.model, ""
    with suppress(ValueError):
        template = service.tokenizer.chat_template().source
    return {
        "model_alias": service.name,
        "model_path": model.name,
        "total_slots": service.slots,
        "default_generation_settings": {"n_ctx": model.context, "params": service.defaults},
        "chat_template": template,
        "modalities": {"vision": False, "audio": False},
        "build_info": FINGERPRINT,
    }


def tokenize(service: Service, body: Json) -> Json:
    request, tokenizer = TokenizeRequest.model_validate(body), service.tokenizer
    tokens = tokenizer.encode(request.content)[0 if request.add_special else len(tokenizer.encode("")) :]

    def piece(token: int) -> str | list[int]:
        try:
            return tokenizer.spelling(token).decode()
        except UnicodeDecodeError:
            return list(tokenizer.spelling(token))

    return {"tokens": [{"id": token, "piece": piece(token)} for token in tokens] if request.with_pieces else tokens}


def detokenize(service: Service, body: Json) -> Json:
    tokens, vocabulary = DetokenizeRequest.model_validate(body).tokens, service.model.vocabulary
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise ValueError(f"tokens has an id outside the vocabulary of {vocabulary:,}")
    return {"content": b"".join(map(service.tokenizer.spelling, tokens)).decode(errors="replace")}


def apply_template(service: Service, body: Json) -> Json:
    return {"prompt": unescape(ChatCompletions(service, body).render().text)}
