"""Plain requests to the dashboard, and a dashboard whose calls a test can disturb."""

import asyncio
import html
import http.client
import re
import shutil
import threading
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import grpc
from aiohttp import web
from google.protobuf import descriptor_pool, message_factory

from raftsched.client.transport.grpc_transport import error_of
from raftsched.web import mount

CHROMIUM = shutil.which("chromium")
HOSTILE = "<img/src=x/onerror=alert(1)>\"'&amp;"
PAGES = [
    "/",
    "/queues",
    "/tasks",
    "/dead-letters",
    "/schedules",
    "/workflows",
    "/workers",
    "/alerts",
    "/cluster",
]


class Answer(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage


def fetch(site, path, form=None, tls=None, **headers):
    host = urlsplit(site).netloc
    connection = (
        http.client.HTTPSConnection(host, context=tls) if tls else http.client.HTTPConnection(host)
    )
    if form is not None:
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Origin": site} | headers
    sent = {name: value for name, value in headers.items() if value}
    connection.request("GET" if form is None else "POST", path, form and urlencode(form), sent)
    with connection.getresponse() as answer:
        got = Answer(answer.status, answer.read().decode(), answer.headers)
    connection.close()
    return got


def fields_of(form):
    return {n: html.unescape(v) for n, v in re.findall(r'name="(\w+)" value="(.*?)"', form)}


def form_in(page, action):
    """The fields of the page's first button for this action."""
    return fields_of(
        re.search(rf'<form [^>]*data-key="{action}\b.*?</form>', page.text, re.DOTALL)[0]
    )


def text_of(page):
    """What a reader sees in the page's main part."""
    main = page.text.partition("<main")[2].partition(">")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub("<.*?>", " ", main)).split())


def links_in(page):
    return [html.unescape(each) for each in re.findall(r'<a [^>]*href="(/.*?)"', page.text)]


def rows_in(page, section):
    """The keys of a table's rows, which are ids for a list of tasks."""
    table = page.text.partition(f'id="{section}"')[2].partition("</section>")[0]
    return [html.unescape(each) for each in re.findall(r'<tr data-key="(.*?)"', table)]


class Relay:
    """A dashboard in this process, which passes its calls on to a real node.

    A test may set `hooks[method]`, which is given the request and a function that sends it.
    """

    def __init__(self, channel):
        self.hooks, self.site, self._channel = {}, "", channel

    async def serve(self, name, fields, token, caller):
        method = descriptor_pool.Default().FindMethodByName(
            f"raftsched.v1.{name.replace('/', '.')}"
        )
        asked, answered = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        call = self._channel.unary_unary(
            f"/raftsched.v1.{name}", asked.SerializeToString, answered.FromString
        )
        request = asked(**fields)

        def send():
            try:
                return call(request)
            except grpc.RpcError as error:
                raise error_of(error, "the node") from None

        return self.hooks.get(method.name, lambda request, send: send())(request, send)


@contextmanager
def relay_to(endpoint):
    loop, app = asyncio.new_event_loop(), web.Application()
    thread = threading.Thread(target=loop.run_forever)
    with grpc.insecure_channel(endpoint) as channel:
        mount(app, (relay := Relay(channel)).serve)
        runner = web.AppRunner(app, shutdown_timeout=0.1)

        async def start():
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()

        thread.start()
        try:
            asyncio.run_coroutine_threadsafe(start(), loop).result()
            relay.site = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield relay
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
