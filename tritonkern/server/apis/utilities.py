"""The routes that generate nothing: the model's description, and llama-server's tokenizer routes."""

from pydantic import StrictInt

from tritonkern.server.apis.chat import ChatCompletions
from tritonkern.server.apis.fields import Fields
from tritonkern.server.apis.openai_shapes import FINGERPRINT
from tritonkern.server.service import Service
from tritonkern.server.wire import Json


class TokenizeRequest(Fields):
    content: str = ""
    add_special: bool = False
    with_pieces: bool = False


class DetokenizeRequest(Fields):
    tokens: list[StrictInt]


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
    model = service.model
    return {
        "model_alias": service.name,
        "model_path": model.name,
        "total_slots": service.slots,
        "default_generation_settings": {"n_ctx": model.context, "params": service.defaults},
        "chat_template": model.tokenizer.chat_template if model.tokenizer else "",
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


def _spell(service: Service, tokens: list[int]) -> str:
    return b"".join(map(service.tokenizer.spelling, tokens)).decode(errors="replace")


def detokenize(service: Service, body: Json) -> Json:
    tokens, vocabulary = DetokenizeRequest.model_validate(body).tokens, service.model.vocabulary
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise ValueError(f"tokens has an id outside the vocabulary of {vocabulary:,}")
    return {"content": _spell(service, tokens)}


def apply_template(service: Service, body: Json) -> Json:
    """Without the first token that encoding adds, so that the text can be sent as a prompt."""
    return {"prompt": service.tokenizer.render_chat(ChatCompletions(service, body))}
