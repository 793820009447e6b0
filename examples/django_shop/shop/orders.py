from typing import Any

from django.db import transaction

from .models import Order
from .tasks import send_receipt


def place_order(email: str) -> Any:
    """Store an order and the task for its receipt, or neither. Returns the task's result."""
    with transaction.atomic():
        order = Order.objects.create(email=email)
        result = send_receipt.enqueue(order.pk)
        order.full_clean()  # If this raises, the task is rolled back with the order.
    return result
