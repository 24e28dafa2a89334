"""Replies that their engine leaves waiting, as vLLM's does once it has stopped. App and engine are stand-ins."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.vllm

CHAT = {"model": "m", "messages": [{"role": "user", "content": "?"}], "max_tokens": 9}


async def never_ends(request):
    from starlette.responses import StreamingResponse

    async def silence():
        yield await asyncio.Future()

    if (await request.json())["stream"]:
        return StreamingResponse(silence(), media_type="text/event-stream")
    return await asyncio.Future()


async def error_of(create, stream, **request):
    import anthropic
    import openai

    with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
        async for _ in await create(stream=stream, **request):
            pass
    return str(raised.value)


async def errors_after(ending):
    """What each route's real client raises, whole and streamed, and what was closed in which order."""
    import uvicorn
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI
    from starlette.applications import Starlette
    from starlette.routing import Route

    from hf_copt.serving.server.admission import Admission
    from hf_copt.serving.server.wire import Middleware

    async def close_audits(seconds):
        closed.append(f"audits in {seconds} s")

    closed = []
    engine = SimpleNamespace(errored=False, check_admission=None, get_num_queued_tokens=None)
    engine.shutdown = lambda timeout: closed.append("engine")
    app = Starlette(routes=[Route("/{path:path}", never_ends, methods=["POST"])])
    app.add_middleware(Middleware)
    app.state.args, app.state.copt_admission = SimpleNamespace(sse_keep_alive_interval=0.01), Admission(engine)
    app.state.copt_admission.watch(close_audits)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        serving = asyncio.create_task(server.serve([listening]))
        url, own = f"http://127.0.0.1:{listening.getsockname()[1]}", {"api_key": "unused", "max_retries": 0}
        async with AsyncOpenAI(base_url=url, **own) as openai, AsyncAnthropic(base_url=url, **own) as anthropic:
            routes = [(openai.chat.completions.create, CHAT), (anthropic.messages.create, CHAT)]
            routes += [(openai.responses.create, {"model": "m", "input": "?"})]
            errors = asyncio.gather(
                *(error_of(ask, stream, **body) for ask, body in routes for stream in (False, True))
            )
            while app.state.copt_admission.responses < 6:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(ending, engine)
            await errors
        server.should_exit = True
        await serving  # which waits for every connection
    return errors.result(), closed


@pytest.mark.parametrize(
    ("ending", "then"),
    [(lambda engine: engine.shutdown(timeout=0.1), ["engine"]), (lambda engine: setattr(engine, "errored", True), [])],
    ids=["time is up", "it has died"],
)
def test_a_reply_whose_engine_has_gone_ends_with_an_error_that_its_client_raises(ending, then):
    errors, closed = asyncio.run(asyncio.wait_for(errors_after(ending), 60))
    assert ["engine stopped before this reply had ended" in error for error in errors] == [True] * 6
    assert closed == ["audits in 0.0 s", *then]
