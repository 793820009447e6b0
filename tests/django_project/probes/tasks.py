import time
from contextlib import suppress
from pathlib import Path

from django.db import transaction
from shop.models import Order
from shop.tasks import app, task

import raftsched

ran = []


class Declined(Exception):
    pass


@task
def echo(*args, **kwargs):
    ran.append(args)
    return args, kwargs


@task
def add_order(email):
    return Order.objects.create(email=email).pk


@task
async def add_order_async(email):
    return (await Order.objects.acreate(email=email)).pk


@task(takes_context=True)
def fail_until(context, attempt):
    if context.attempt < attempt:
        raise Declined("not yet") if context.attempt > 1 else KeyError("first")
    return context.task_result.id


@task
def return_a_set():
    ran.append("set")
    return {1}


@task
def enqueue_another():
    with transaction.atomic():
        return add_order.enqueue("later@example.com").id


@task
def add_order_durably(email, is_fresh=False):
    ctx = raftsched.context()
    if not is_fresh:
        ctx.restart(email, is_fresh=True)
    pk = ctx.step("add", lambda: Order.objects.create(email=email).pk)
    with suppress(BaseException):
        ctx.sleep(60)
    return pk


@task
async def add_order_durably_async(email):
    ctx = raftsched.context()
    pk = await ctx.step_async("add", lambda: Order.objects.get_or_create(email=email)[0].pk)
    await ctx.sleep_async(60)
    return pk


@task
def outlast_a_drain(path):
    Path(path).touch()
    while not raftsched.context().cancelled:
        time.sleep(0.02)
    raise InterruptedError


@app.task(isolate=True)
def count_in_isolation() -> int:
    return Order.objects.count()


@app.task
async def count_async() -> int:
    return await Order.objects.acount()


def undeclared():
    ran.append("undeclared")
