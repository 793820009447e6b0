"""A FastAPI service whose worker runs on its event loop and shares its resources.

Run `uvicorn examples.fastapi_service:api`, then `curl -X POST localhost:8000/orders/7/receipt`.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from fastapi import FastAPI, HTTPException, Request, Response

import raftsched

# A request should not hang for long if the cluster cannot be reached.
app = raftsched.App(timeout=3)
request_id: ContextVar[str] = ContextVar("request_id", default="")


@dataclass
class Receipt:
    order_id: int
    request_id: str


@app.on_submit
def send_request_id(task: raftsched.NewTask) -> None:
    task.headers["request-id"] = request_id.get()


@app.middleware
def restore_request_id(ctx: raftsched.Context) -> Iterator[None]:
    request_id.set(ctx.headers.get("request-id", ""))
    yield


@app.lifespan
async def mailer() -> AsyncIterator[None]:
    # This queue stands in for a connection pool. Like one, it belongs to one event loop.
    app.state.sent = asyncio.Queue()
    yield


@app.task(retry_on=(ConnectionError, TimeoutError))
async def send_receipt(order_id: int) -> Receipt:
    receipt = Receipt(order_id, request_id.get())
    await app.state.sent.put(receipt)
    return receipt


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with raftsched.Worker(app):
        yield


api = FastAPI(lifespan=lifespan)


@api.middleware("http")
async def note_request_id(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    request_id.set(request.headers.get("x-request-id", "")[:128] or uuid.uuid4().hex)
    return await call_next(request)


@api.post("/orders/{order_id}/receipt", status_code=202)
async def ask_for_receipt(order_id: int) -> dict[str, str]:
    try:
        task = await send_receipt.options(id=f"receipt-{order_id}").submit_async(order_id)
    except raftsched.Unavailable:
        raise HTTPException(503, "try again") from None
    return {"task_id": task.id}


@api.get("/orders/{order_id}/receipt")
async def get_receipt(order_id: int) -> Receipt:
    try:
        return await send_receipt.wait_async(f"receipt-{order_id}", timeout=10)
    except raftsched.NotFound:
        raise HTTPException(404, "no receipt was asked for") from None
    except TimeoutError:
        raise HTTPException(504, "the receipt is not ready") from None
