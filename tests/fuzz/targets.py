"""What the fuzzers try: for each parser, valid examples and a function that reads any bytes.

The function either checks what was read, or raises the error that a user would be shown.
"""

from collections.abc import Callable
from typing import NamedTuple

from raftsched.errors import FailedPrecondition, InvalidArgument
from tests.fuzz import binary_formats, json_calls, text_formats


class Target(NamedTuple):
    read: Callable[[bytes], None]
    examples: Callable[[], list[bytes]]
    shows_refusals: bool = True  # A bad frame only closes its link.

    def accepts(self, data):
        """Raises unless the input is either read properly or refused with a fit message."""
        try:
            self.read(data)
        except (InvalidArgument, FailedPrecondition) as refusal:
            if self.shows_refusals:
                text_formats.check_message(refusal.message)
            return False
        return True


TARGETS = {
    "cron": Target(text_formats.read_cron, text_formats.crons),
    "rrule": Target(text_formats.read_rrule, text_formats.rrules),
    "crontab": Target(text_formats.read_crontab, text_formats.crontabs),
    "quantity": Target(text_formats.read_quantity, text_formats.quantities),
    "json": Target(json_calls.read_request, json_calls.requests),
    "link": Target(binary_formats.read_link, binary_formats.links, shows_refusals=False),
    "frame": Target(binary_formats.read_frame, binary_formats.frames, shows_refusals=False),
    "manifest": Target(binary_formats.read_manifest, binary_formats.manifests),
    "group": Target(binary_formats.read_group, binary_formats.groups),
    "block": Target(binary_formats.read_block, binary_formats.blocks_of_backup),
}
