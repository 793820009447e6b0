"""The part of the audit that checks the forecast's counters, logs and dead-letter counters."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from msgspec import msgpack

from raftsched.core.machine.segments import Segment
from raftsched.core.monitoring.forecast_counters import rule_key, rule_of
from raftsched.core.schedules.records import decode_schedule
from raftsched.core.tasks.records import State, decode_record
from raftsched.core.tasks.spec import decode_spec
from raftsched.storage import keys


def audit_counters(
    items: Mapping[bytes, bytes], segments: Mapping[bytes, Segment]
) -> Iterator[str]:
    def under(prefix: bytes) -> dict[bytes, bytes]:
        return {key: value for key, value in items.items() if key.startswith(prefix)}

    due: defaultdict[bytes, list[int]] = defaultdict(lambda: [0] * 60)
    for key, segment in segments.items():
        if key.startswith(keys.TIMERS) and isinstance(segment.tag, bytes):
            (tenant, queue), due_s = (
                keys.tenant_and_queue(segment.tag),
                keys.time_ms_of(key) // 1000,
            )
            due[keys.due(tenant, due_s // 60, queue)][due_s % 60] += len(segment.members)
    if {key: msgpack.decode(value) for key, value in under(keys.DUE).items()} != due:
        yield "the counts of what falls due differ from the timers"
    rules = filter(
        None, (rule_of(decode_schedule(each)) for each in under(keys.SCHEDULES).values())
    )
    if {k: msgpack.decode(v) for k, v in under(keys.RULES).items()} != Counter(
        rule_key(*r) for r in rules
    ):
        yield "the counts of rules differ from the schedules"
    logs: dict[bytes, int] = {}
    with_dead_letters = set()
    for key, record in ((key, decode_record(stored)) for key, stored in under(keys.TASKS).items()):
        logs |= {
            keys.log(key, each.token): each.log_bytes for each in record.attempts if each.log_bytes
        }
        if record.state is State.FAILED:
            spec = decode_spec(record.spec)
            with_dead_letters.add(keys.of_tenant(keys.DEAD_LETTERS, spec.tenant, spec.queue))
    if {key: len(value) for key, value in under(keys.LOGS).items()} != logs:
        yield "the stored logs are not those of the attempts"
    if under(keys.DEAD_LETTERS).keys() != with_dead_letters:
        yield "the queues that count arrivals are not those with dead letters"
