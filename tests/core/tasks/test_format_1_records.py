"""A task's record, as format 1 has it."""

from msgspec import msgpack, structs

from raftsched.core.tasks.records import Attempt, Outcome, TaskRecord, decode_record, encode_record

FORMAT_1_FIELDS = 29


def record_with(**fields):
    return structs.replace(TaskRecord(b"spec", b"payload", "me", 1, 2, 3, 100, 100), **fields)


def test_a_record_and_its_successor_get_no_field_that_they_do_not_use():
    encoded = encode_record(record := record_with(successor=record_with()))
    fields = msgpack.decode(encoded)
    successor = fields[TaskRecord.__struct_fields__.index("successor")]
    assert (len(fields), len(successor)) == (FORMAT_1_FIELDS, FORMAT_1_FIELDS)
    assert (msgpack.encode(fields), decode_record(encoded)) == (encoded, record)


def test_each_later_field_is_kept_once_it_is_used():
    for name in TaskRecord.__struct_fields__[FORMAT_1_FIELDS:]:
        fields = msgpack.decode(encode_record(record_with(**{name: 7})))
        assert fields[TaskRecord.__struct_fields__.index(name)] == 7


def test_a_task_that_was_retried_under_format_1_is_for_its_first_due_time():
    failed, running = Attempt(1, 1, 1, "w", 100, 101, Outcome.FAILED), Attempt(2, 2, 1, "w", 500)
    assert record_with(due_us=500, attempts=(failed, running)).scheduled_us == 100
    rescheduled = record_with(due_us=500, attempts=(running,))
    assert rescheduled.scheduled_us == 500
