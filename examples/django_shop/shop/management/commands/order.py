import time
from argparse import ArgumentParser

from django.core.management.base import BaseCommand

from ...orders import place_order


class Command(BaseCommand):
    help = "Places an order, and waits for its receipt."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("email")

    def handle(self, email: str, **options: object) -> None:
        result = place_order(email)
        while not result.is_finished:
            time.sleep(0.1)
            result.refresh()
        self.stdout.write(result.return_value)
