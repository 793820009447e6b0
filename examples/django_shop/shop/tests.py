from django.core.exceptions import ValidationError
from django.test import TestCase

from raftsched.django import testing

from .models import Order
from .orders import place_order


class OrderTests(TestCase):
    def setUp(self) -> None:
        self.cluster = self.enterContext(testing.cluster())

    def test_an_order_gets_a_receipt(self) -> None:
        place_order("ada@example.com")
        self.cluster.advance()
        self.assertTrue(Order.objects.get().receipt_sent)

    def test_a_refused_order_gets_none(self) -> None:
        with self.assertRaises(ValidationError):
            place_order("not an address")
        self.assertEqual(self.cluster.submitted(), [])
