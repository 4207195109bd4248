"""A small proxy before vLLM prefill and decode servers, for trying kvferry out: `python -m kvferry.proxy --help`.

Once a prefill has answered one request, the proxy can write its next tickets itself. It then calls the decode at the
same time, so that finished chunks move while later ones compute. If the prefill's own ticket turns out to differ, as
after a restart, a preemption or a wait for blocks, the decode is called again with that.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

try:
    import aiohttp
    from aiohttp import web
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError("the proxy needs aiohttp; pip install it, or kvferry's extra `proxy`") from missing

_AVOID_SECONDS = 5.0
_FORWARDED_HEADERS = ("Authorization", "X-Request-Id")
# What would make a prefill go on after its first token, or is refused beside `max_tokens` 1.
_DECODE_ONLY = {"stream", "stream_options", "n", "min_tokens", "max_completion_tokens"}


@dataclass
class _Server:
    url: str
    busy: int = 0
    last_used: float = 0.0
    avoid_until: float = 0.0
    # A prefill's last ticket, and the sources that its tickets have named.
    ticket: dict[str, Any] | None = None
    sources: set[str] = field(default_factory=set)
    has_replicas: bool = False

    def remember(self, ticket: dict[str, Any]) -> None:
        """A source that comes back is no restart, but one of several replicas, and the next cannot be foretold."""
        source = ticket["kvferry_source"]
        if self.ticket and source != self.ticket["kvferry_source"] and source in self.sources:
            self.has_replicas = True
        self.ticket = ticket
        self.sources.add(source)


class _Proxy:
    def __init__(self, prefills: list[str], decodes: list[str], streaming: bool) -> None:
        self._prefills, self._decodes = [_Server(url) for url in prefills], [_Server(url) for url in decodes]
        self._streaming = streaming

    async def connections(self, _: web.Application) -> AsyncIterator[None]:
        # A connection is never reused, because the server may be closing it at that moment.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(sock_connect=10)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            yield

    async def models(self, request: web.Request) -> web.StreamResponse:
        with _choose(self._decodes) as decode:
            return await _relay(request, await self._call_decode(decode, request, None))

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await _body(request)
        with _choose(self._prefills) as prefill, _choose(self._decodes) as decode, contextlib.ExitStack() as calls:

            def call_decode(ticket: dict[str, Any]) -> asyncio.Task[aiohttp.ClientResponse]:
                call = asyncio.create_task(self._call_decode(decode, request, body | {"kv_transfer_params": ticket}))
                calls.callback(_hang_up, call)
                return call

            asked: dict[str, Any] = {"do_remote_decode": True, "do_remote_prefill": False}
            guess = early = None
            if self._streaming and prefill.ticket and not prefill.has_replicas:
                asked["kvferry_offer"] = secrets.token_hex(16)
                guess = prefill.ticket | {"kvferry_offer": asked["kvferry_offer"]}
                early = call_decode(guess)
            first = {key: value for key, value in body.items() if key not in _DECODE_ONLY}
            first |= {"max_tokens": 1, "kv_transfer_params": asked}
            prefill, reply = await self._call(prefill, self._prefills, request, first)
            if not reply.ok:
                return await _relay(request, reply)
            params = await _params(prefill, reply)
            ticket = {key: value for key, value in params.items() if key.startswith(("kvferry_", "do_remote_"))}
            if "kvferry_source" in ticket:
                prefill.remember(ticket)
            if early and ticket == guess:
                return await _relay(request, await early)
            calls.close()
            return await _relay(request, await call_decode(params))

    async def _call_decode(self, decode: _Server, request: web.Request, body: object) -> aiohttp.ClientResponse:
        return (await self._call(decode, self._decodes, request, body))[1]

    async def _call(
        self, server: _Server, peers: list[_Server], request: web.Request, body: object
    ) -> tuple[_Server, aiohttp.ClientResponse]:
        """A server that takes no connection has not seen the request, so one of its `peers` gets it."""
        headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
        try:
            url = server.url + request.path
            return server, await self._session.request(request.method, url, json=body, headers=headers)
        except aiohttp.ClientError as error:
            server.avoid_until = time.monotonic() + _AVOID_SECONDS
            others = [peer for peer in peers if peer is not server]
            if not (others and isinstance(error, aiohttp.ClientConnectorError)):
                raise web.HTTPBadGateway(text=f"{server.url} did not answer: {error}") from None
        with _choose(others) as other:
            return await self._call(other, others, request, body)


@contextlib.contextmanager
def _choose(servers: list[_Server]) -> Iterator[_Server]:
    now = time.monotonic()
    server = min(servers, key=lambda server: (server.avoid_until > now, server.busy, server.last_used))
    server.busy, server.last_used = server.busy + 1, now
    try:
        yield server
    finally:
        server.busy -= 1


def _hang_up(call: asyncio.Task[aiohttp.ClientResponse]) -> None:
    """vLLM aborts a request whose connection closes."""
    if not call.cancel() and not call.cancelled() and call.exception() is None:
        call.result().close()


async def _body(request: web.Request) -> dict[str, Any]:
    try:
        body = await request.json()
    except (ValueError, LookupError) as error:
        raise web.HTTPBadRequest(text=f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise web.HTTPBadRequest(text="the body must be a JSON object")
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int):
        raise web.HTTPBadRequest(
            text=f"the request has {len(prompt)} prompts, and a ticket serves one; send each alone"
        )
    return body


async def _params(prefill: _Server, reply: aiohttp.ClientResponse) -> dict[str, Any]:
    async with reply:
        with contextlib.suppress(aiohttp.ClientError, ValueError, AttributeError):
            if isinstance(params := (await reply.json()).get("kv_transfer_params"), dict):
                return params
    raise web.HTTPBadGateway(text=f"{prefill.url} returned no kv_transfer_params; start it with the KvferryConnector")


async def _relay(request: web.Request, reply: aiohttp.ClientResponse) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
    async with reply:
        await response.prepare(request)
        try:
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        except aiohttp.ClientError:
            # Half an answer must not look like a whole one.
            if request.transport:
                request.transport.close()
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: aiohttp.typedefs.Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        return web.json_response({"error": {"message": error.text, "code": error.status}}, status=error.status)


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL like http://127.0.0.1:8100")
    return text.rstrip("/").removesuffix("/v1")


def _main() -> None:
    parser = argparse.ArgumentParser("python -m kvferry.proxy", description="Serves the OpenAI API from vLLM servers.")
    for role in ("prefill", "decode"):
        parser.add_argument(f"--{role}", nargs="+", action="extend", type=_url, required=True, metavar="URL")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument("--no-streaming", action="store_true", help="call a decode only after its prefill has answered")
    args = parser.parse_args()
    proxy = _Proxy(args.prefill, args.decode, not args.no_streaming)
    app = web.Application(client_max_size=256 << 20, middlewares=[_errors_as_json])
    app.cleanup_ctx.append(proxy.connections)
    app.router.add_get("/v1/models", proxy.models)
    for path in ("/v1/completions", "/v1/chat/completions"):
        app.router.add_post(path, proxy.complete)
    try:
        web.run_app(app, host=args.host, port=args.port, handler_cancellation=True, shutdown_timeout=1)
    except (OSError, OverflowError) as error:
        parser.exit(1, f"cannot listen on {args.host}:{args.port}: {error}\n")


if __name__ == "__main__":
    _main()
