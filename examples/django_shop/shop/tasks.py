import django

import raftsched

from .models import Order

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task

app = raftsched.App()


@task
def send_receipt(order_id: int) -> str:
    order = Order.objects.get(pk=order_id)
    order.receipt_sent = True
    order.save()
    return f"receipt sent to {order.email}"


# raftsched's own kind of task runs in the same worker, and can have a schedule.
@app.schedule(cron="0 6 * * *")
@app.task
def count_orders() -> int:
    return int(Order.objects.count())
