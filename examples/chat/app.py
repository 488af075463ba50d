"""A chat back end with streaming, editing, regenerating and earlier versions, for any OpenAI-compatible provider.

    OPENAI_BASE_URL=http://127.0.0.1:11434/v1 OPENAI_API_KEY=none python examples/chat/app.py --model llama3.2

It keeps no messages of its own. Sending, editing and regenerating are one request, which gives a query and the id of
the message that it follows. Whatever stood there before goes to a branch.
"""

import argparse
import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import uvicorn
from openai import APIError, APIStatusError, AsyncOpenAI, AsyncStream
from openai.types.chat import ChatCompletionChunk
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from turnkeep import AsyncRuntime, AsyncSession, Conflict, InvalidArgument, NotFound, TurnkeepError

USER = "local"  # a real product takes this from its login


class Query(BaseModel):
    text: str = Field(min_length=1)
    after: str | None  # the id of the message before it, or None for a chat's first


def open_chat(request: Request, **settings: Any) -> AsyncSession:
    return request.state.runtime.session(request.path_params["chat"], user=USER, **settings)


async def show_page(request: Request) -> Response:
    return FileResponse(Path(__file__).with_name("index.html"))


async def list_chats(request: Request) -> Response:
    entries = await request.state.runtime.sessions(user=USER, order="recent", limit=100)
    return JSONResponse([{"id": entry.session_id, "title": entry.title} for entry in entries])


async def show_chat(request: Request) -> Response:
    session = open_chat(request, create=False)
    messages = []
    async for page in session.pages():
        for id, message in zip(page.message_ids, page.messages, strict=True):
            messages.append({"id": id, "role": message["role"], "text": message["content"]})
    versions = [{"id": one.branch_id, "after": one.after, "preview": one.preview} for one in await session.branches()]
    return JSONResponse({"messages": messages, "versions": versions})


async def switch_version(request: Request) -> Response:
    await open_chat(request, create=False).switch(request.path_params["version"])
    return Response(status_code=204)


async def delete_chat(request: Request) -> Response:
    await open_chat(request, create=False).delete()
    return Response(status_code=204)


async def send_query(request: Request) -> Response:
    if request.headers.get("content-type") != "application/json":  # which another site's form cannot send
        raise HTTPException(415, "Send the query as application/json.")
    query = Query.model_validate_json(await request.body())
    is_first = query.after is None
    session = open_chat(request, create=is_first, model=request.state.model, token_budget=request.state.token_budget)
    synced = await session.sync([{"role": "user", "content": query.text}], after=query.after)
    if is_first:
        await session.configure(title=query.text[:60])
    events = answer(request.state.provider, request.state.model, session, synced.last_message_id)
    return StreamingResponse((json.dumps(event) + "\n" async for event in events), media_type="application/x-ndjson")


async def answer(
    provider: AsyncOpenAI, model: str, session: AsyncSession, query_id: str | None
) -> AsyncIterator[dict[str, str]]:
    """Gives the reply's text as it comes, and stores it once it is whole. The last event is an `id` or an `error`."""
    pieces = []
    usage = None
    is_whole = False
    try:
        async with await start_reply(provider, model, session) as stream:
            async for chunk in stream:
                usage = chunk.usage or usage
                for choice in chunk.choices:
                    is_whole = is_whole or choice.finish_reason is not None
                    if choice.delta.content:
                        pieces.append(choice.delta.content)
                        yield {"text": choice.delta.content}
        if not is_whole:
            yield {"error": "The reply broke off. Regenerate it."}
            return
        reply = {"role": "assistant", "content": "".join(pieces)}
        appended = await session.append(reply, usage=usage, expect_last=query_id)
        yield {"id": appended.message_ids[0]}
    except (Conflict, NotFound):
        yield {"error": "The chat was changed or deleted meanwhile, so this reply was dropped."}
    except (APIError, TurnkeepError) as error:
        yield {"error": error.message}


async def start_reply(provider: AsyncOpenAI, model: str, session: AsyncSession) -> AsyncStream[ChatCompletionChunk]:
    """Sends the context, and a shorter one if the provider says that it is too long."""

    async def send() -> AsyncStream[ChatCompletionChunk]:
        context = await session.context()
        return await provider.chat.completions.create(
            model=model, messages=context.messages, stream=True, stream_options={"include_usage": True}
        )

    try:
        return await send()
    except APIStatusError as error:
        if not await session.tighten(error):
            raise
        return await send()


def refuse(request: Request, error: Exception) -> Response:
    status = 404 if isinstance(error, NotFound) else 400
    return JSONResponse({"error": str(error)}, status)


def make_app(data: str, model: str, token_budget: int) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[dict[str, Any]]:
        async with AsyncRuntime(data) as runtime, AsyncOpenAI() as provider:
            yield {"runtime": runtime, "provider": provider, "model": model, "token_budget": token_budget}

    return Starlette(
        routes=[
            Route("/", show_page),
            Route("/chats", list_chats),
            Route("/chats/{chat}", show_chat),
            Route("/chats/{chat}", send_query, methods=["POST"]),
            Route("/chats/{chat}", delete_chat, methods=["DELETE"]),
            Route("/chats/{chat}/version/{version}", switch_version, methods=["PUT"]),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
        exception_handlers={NotFound: refuse, InvalidArgument: refuse, ValidationError: refuse},
        lifespan=lifespan,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--token-budget", type=int, default=16_000)
    parser.add_argument("--data", default="./data")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    options = parser.parse_args()

    app = make_app(options.data, options.model, options.token_budget)
    listener = socket.create_server(("127.0.0.1", options.port))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
