"""Decides whether a submission repeats the stored task that has its id, or conflicts with it."""

from msgspec import Raw, json, structs

from raftsched import limits
from raftsched.core.tasks import payloads
from raftsched.core.tasks.defaults import unset_fields
from raftsched.core.tasks.records import TaskRecord
from raftsched.core.tasks.spec import ChosenOptions, Spec, decode_spec
from raftsched.core.workflows import admission

# A fraction keeps its text, since two that differ may round to one float.
_decode_json = json.Decoder(float_hook=Raw).decode
_encode_sorted = json.Encoder(order="sorted").encode


def is_repeat(old: TaskRecord, new: TaskRecord, format_version: int) -> bool:
    own = [(each.sent_due_us, each.expires_us, admission.content(each)) for each in (old, new)]
    if own[0] != own[1] or not _has_same_options(old.spec, new.spec):
        return False
    if old.payload == new.payload:
        return True
    if old.durable is not None and old.durable.submitted_digest == payloads.digest(new.payload):
        return True  # The function has since started afresh with another payload.
    is_json = all(_is_json(decode_spec(each.spec)) for each in (old, new))
    return format_version >= 2 and is_json and _is_same_json(old.payload, new.payload)


def _has_same_options(encoded_old: bytes, encoded_new: bytes) -> bool:
    if encoded_old == encoded_new:
        return True
    old, new = decode_spec(encoded_old), decode_spec(encoded_new)
    if new.compared is None:
        # Compare every option, except those that both left to the queue's defaults.
        unset = unset_fields(old.unset & new.unset)
        ignored = dict.fromkeys(["unset", "compared", "headers", *unset])
        return structs.replace(old, **ignored) == structs.replace(new, **ignored)
    # Compare the options that either submission set explicitly. If the stored task does not record
    # which those were, only the new submission's count.
    earlier = old.compared or ChosenOptions()
    fields = "type", "keyed", "is_run", *earlier.fields, *new.compared.fields
    old_labels, new_labels = dict(old.labels), dict(new.labels)
    return all(getattr(old, field) == getattr(new, field) for field in fields) and all(
        old_labels.get(name) == new_labels.get(name)
        for name in (*earlier.labels, *new.compared.labels)
    )


def _is_json(spec: Spec) -> bool:
    media_type = spec.content_type.partition(";")[0].strip().lower()
    return media_type == limits.DEFAULT_CONTENT_TYPE or media_type.endswith("+json")


def _is_same_json(one: bytes, other: bytes) -> bool:
    """Compare JSON apart from spacing and key order. Python's `==` would take true for 1."""
    try:
        return _encode_sorted(_decode_json(one)) == _encode_sorted(_decode_json(other))
    except (ValueError, RecursionError):
        # Replicas may run out of stack at different depths, but neither answer changes any state.
        return False
