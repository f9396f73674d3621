"""Asking a local model server for its context window and vision, which its settings decide and not a model's name."""

from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic_ai.models import Model

LLAMA_CPP = "llama.cpp"
OLLAMA = "ollama"
VLLM = "vllm"

_ANSWER_SECONDS = 5
# Ollama's own limit for loading a model.
_LOADING_SECONDS = 300


class Served(NamedTuple):
    """How a server runs a model. What it does not tell is None."""

    window: int | None = None
    takes_images: bool | None = None


def is_local(model: Model) -> bool:
    """Say whether a model runs on a server of the user's own. Ollama also passes requests on to its cloud."""
    if model.system == OLLAMA:
        host = f".{urlsplit(model.base_url or '').hostname}"
        return not (host.endswith(".ollama.com") or model.model_name.endswith(("-cloud", ":cloud")))
    return model.system in (LLAMA_CPP, VLLM)


async def how_served(model: Model) -> Served:
    """Ask a local server how it runs a model."""
    if not (is_local(model) and (client := getattr(model, "client", None))):
        return Served()
    ask = {OLLAMA: _ask_ollama, VLLM: _ask_vllm, LLAMA_CPP: _ask_llama_cpp}[model.system]
    root = str(model.base_url).rstrip("/").removesuffix("/v1")
    # A proxy may pass only chat requests. If the server itself is at fault, the chat request will say so.
    with suppress(Exception):
        window, sees = await ask(client.with_options(max_retries=0, timeout=_ANSWER_SECONDS), root, model.model_name)
        return Served(window if type(window) is int and window > 0 else None, sees if type(sees) is bool else None)
    return Served()


async def _ask_ollama(client: Any, root: str, name: str) -> tuple[Any, Any]:
    # Only a loaded model has a window. A request with no prompt loads it just as a chat request would.
    loading = client.with_options(timeout=_LOADING_SECONDS)
    await loading.post(f"{root}/api/generate", body={"model": name, "stream": False}, cast_to=object)
    loaded = await client.get(f"{root}/api/ps", cast_to=object)
    names, sees = (name.lower(), f"{name.lower()}:latest"), None
    with suppress(Exception):
        sees = "vision" in (await client.post(f"{root}/api/show", body={"model": name}, cast_to=object))["capabilities"]
    return next((one["context_length"] for one in loaded["models"] if one["name"].lower() in names), None), sees


async def _ask_vllm(client: Any, root: str, name: str) -> tuple[Any, Any]:
    listed = await client.get(f"{root}/v1/models", cast_to=object)
    return next((one["max_model_len"] for one in listed["data"] if one["id"] == name), None), None


async def _ask_llama_cpp(client: Any, root: str, name: str) -> tuple[Any, Any]:
    properties = await client.get(f"{root}/props", options={"params": {"model": name}}, cast_to=object)
    return properties["default_generation_settings"]["n_ctx"], properties.get("modalities", {}).get("vision")
