"""The signals that a task has been sent and has not received, oldest first."""

from msgspec import msgpack

from raftsched import limits
from raftsched.core.durable.journal import Journal
from raftsched.core.durable.records import WaitingSignal, decode_mailbox
from raftsched.storage import keys


def add(journal: Journal, name: str, payload: bytes) -> bool:
    """Returns False if the mailbox is full."""
    signals = _read(journal)
    size = sum(signal.size for signal in signals) + len(payload)
    if len(signals) >= limits.MAX_MAILBOX_SIGNALS or size > limits.MAX_MAILBOX_BYTES:
        return False
    number = signals[-1].number + 1 if signals else 0
    journal.put(keys.signal(journal.key, number), payload)
    _store(journal, [*signals, WaitingSignal(number, name, journal.txn.now_us, len(payload))])
    return True


def take(journal: Journal, name: str, by_us: int) -> bytes | None:
    """Remove the oldest signal with this name, and return its payload.

    Unless `by_us` is zero, a signal that arrived after that time is left.
    """
    signals = _read(journal)
    signal = next((each for each in signals if each.name == name), None)
    if signal is None or 0 < by_us < signal.arrived_us:
        return None
    payload = journal.txn.get(payload_key := keys.signal(journal.key, signal.number))
    journal.put(payload_key, None)
    _store(journal, [each for each in signals if each is not signal])
    return payload


def clear(journal: Journal) -> None:
    if signals := _read(journal):
        for signal in signals:
            journal.discard(keys.signal(journal.key, signal.number), signal.size)
        _store(journal, [])


def _read(journal: Journal) -> list[WaitingSignal]:
    if not journal.durable.signals:
        return []
    return decode_mailbox(journal.txn.get(keys.mailbox(journal.key)) or b"")


def _store(journal: Journal, signals: list[WaitingSignal]) -> None:
    journal.durable.signals = len(signals)
    journal.put(keys.mailbox(journal.key), msgpack.encode(signals) if signals else None)
