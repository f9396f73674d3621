"""The agent learns a local server's window from the server. The stand-ins answer in each one's documented shape."""

import io
import warnings

import pytest

from agent.scripted import says, sent
from agent.test_images import encoded, noise
from models import stand_in
from models.stand_in import Reply, Seen
from toolweave.agent import ChatModel

MODELS = ["ollama:tiny", "vllm:tiny", "llama.cpp:tiny"]


@pytest.fixture
def serve(service, monkeypatch):
    """Give a function that sets the server's window. `service.seen` keeps only chat requests."""
    monkeypatch.setenv("OLLAMA_BASE_URL", f"{service.url}/v1")
    monkeypatch.setenv("VLLM_BASE_URL", f"{service.url}/v1")
    service.will_answer(says("Done.", tokens=0))
    chat, loaded, windows = service.answer, [], {"other": 999_999}

    def answer(seen: Seen):
        match seen.path.partition("?")[0]:
            case "/v1/chat/completions":
                return chat(seen)
            case "/api/generate":
                loaded.append(seen.body["model"])
                return Reply({"done": True, "done_reason": "load"})
            case "/api/ps":
                names = ["other", *loaded]
                return Reply({"models": [{"name": f"{n}:latest", "context_length": windows.get(n)} for n in names]})
            case "/v1/models":
                return Reply({"data": [{"id": name, "max_model_len": size} for name, size in windows.items()]})
            case "/props":
                settings = {"n_ctx": windows.get("tiny")}
                return Reply({"default_generation_settings": settings, "modalities": {"vision": False}})
            case "/api/show":
                return Reply({"capabilities": ["completion", "tools"]})
        return Reply(b"404 page not found", 404)

    def get(handler):
        handler.headers["Content-Length"], handler.rfile = "2", io.BytesIO(b"{}")
        handler.do_POST()

    monkeypatch.setattr(service, "answer", answer)
    monkeypatch.setattr(stand_in._Handler, "do_GET", get, raising=False)
    return lambda window: windows.update(tiny=window)


async def is_compacted(agent, service):
    """Send prompts of 7,500 tokens in all, and say whether a summary took the first one's place."""
    service.will_answer(says("Done.", tokens=5000))
    await agent.run("first " * 3000)
    result = await agent.run("later " * 2000)
    assert result.status == "completed", result.error
    return "first" not in sent(service)[0][1]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("window", "expected"), [(10_000, True), (20_000, False), (None, False), ("many", False)])
async def test_the_servers_window_decides_when_to_compact(new_agent, service, serve, model, window, expected):
    serve(window)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert await is_compacted(new_agent(model=model), service) == expected


async def test_a_smaller_window_that_was_given_holds(new_agent, service, serve):
    serve(20_000)
    assert await is_compacted(new_agent(model=ChatModel("ollama:tiny", context_window=10_000)), service)


async def test_a_larger_window_than_the_servers_is_not_believed(new_agent, service, serve):
    serve(10_000)
    with pytest.warns(UserWarning, match="a window of 10,000 tokens, not 20,000"):
        assert await is_compacted(new_agent(model=ChatModel("ollama:tiny", context_window=20_000)), service)


async def test_margins_that_do_not_fit_in_the_servers_window_give_way(new_agent, service, serve):
    serve(10_000)
    with pytest.warns(UserWarning, match="their defaults apply"):
        assert await is_compacted(new_agent(model=ChatModel("vllm:tiny", keep_tokens=20_000)), service)


async def test_a_prompt_that_ollama_would_cut_gets_a_warning(new_agent, serve):
    serve(4096)
    with pytest.warns(UserWarning, match="OLLAMA_CONTEXT_LENGTH"):
        await new_agent(model="ollama:tiny").run("word " * 4000)


async def test_a_model_in_ollamas_cloud_is_not_taken_for_free(new_agent, serve):
    with pytest.warns(UserWarning, match="price of ollama:tiny-cloud is not known"):
        await new_agent(model="ollama:tiny-cloud").run("Hello")


async def test_an_address_without_its_path_is_named(new_agent, service, serve, monkeypatch):
    monkeypatch.setenv("OLLAMA_BASE_URL", service.url)
    assert "usually ends in /v1" in (await new_agent(model="ollama:tiny").run("Hello")).error


@pytest.mark.parametrize("name", ["ollama:tiny", "llama.cpp:tiny"])
async def test_a_server_tells_that_its_model_has_no_vision(new_agent, service, session, serve, name):
    serve(8192)
    image = {"type": "image", "data": encoded(noise(2, 2)), "mimeType": "image/png"}
    await session.add_message({"role": "user", "content": [image]})
    await new_agent(model=name).run()
    assert "cannot see images" in sent(service)[0][1]
