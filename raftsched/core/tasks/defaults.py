"""How a queue's defaults fill in the options that a task leaves unset.

A spec records which options were unset. That way a submission is still recognised as a repeat
after the defaults have changed, and each run of a schedule takes the defaults of its own time.
"""

from collections.abc import Container
from functools import lru_cache

from msgspec import msgpack, structs

from raftsched.core.catalog.settings import Defaults
from raftsched.core.machine.requests import PartitionCommand, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.spec import Spec, decode_spec
from raftsched.storage import keys
from raftsched.task_options import OPTIONS

# The fields of a spec that a queue can fill in. A field's index here is its bit in `Spec.unset`,
# and so is part of the storage format.
DEFAULTABLE_FIELDS = tuple(option.spec_field for option in OPTIONS.values() if option.queue_default)
NO_DEFAULTS = Defaults()

_BUILT_IN = Spec("", "")
_decode_defaults = lru_cache(maxsize=1024)(msgpack.Decoder(Defaults).decode)


def unset_bits(given: Container[str]) -> int:
    return sum(1 << bit for bit, field in enumerate(DEFAULTABLE_FIELDS) if field not in given)


def unset_fields(bits: int) -> list[str]:
    return [field for bit, field in enumerate(DEFAULTABLE_FIELDS) if bits >> bit & 1]


@lru_cache(maxsize=4096)
def with_defaults(encoded: bytes, defaults: Defaults) -> bytes:
    """Fill in a spec's unset options. With NO_DEFAULTS, this gives the spec as it was sent."""
    sent = decode_spec(encoded)
    unset = unset_fields(sent.unset)
    inherited = {field: value for field in unset if (value := getattr(defaults, field)) is not None}
    built_in = {field: getattr(_BUILT_IN, field) for field in unset if field not in inherited}
    spec = structs.replace(sent, **inherited, **built_in)
    if spec.max_retry_delay_us < spec.retry_delay_us:
        # The task's own value wins over its queue's, and the queue's over the built-in one.
        if "max_retry_delay_us" in built_in or "retry_delay_us" not in unset:
            spec.max_retry_delay_us = spec.retry_delay_us
        else:
            spec.retry_delay_us = spec.max_retry_delay_us
    return spec.encode()


class CopyDefaults(PartitionCommand[None], tag="defaults"):
    """Gives a partition the defaults of queues in which it is about to make tasks by itself."""

    defaults: dict[bytes, bytes | None]  # encoded, by the key that each is stored under


@applies(CopyDefaults)
def copy_defaults(txn: Transaction, command: CopyDefaults) -> None:
    for key, encoded in command.defaults.items():
        txn.put(key, encoded)


def with_copied_defaults(txn: Transaction, encoded: bytes) -> bytes:
    spec = decode_spec(encoded)
    copied = txn.get(keys.queue_defaults(spec.tenant, spec.queue))
    return encoded if copied is None else with_defaults(encoded, _decode_defaults(copied))
