import pytest

from raftsched.client.values import codecs
from raftsched.core.finding.error_groups import group_of, pattern_of


@pytest.mark.parametrize(
    ("error", "pattern"),
    [
        ("TimeoutError: order 17 took 30.5 s\n\nTraceback", "TimeoutError: order * took * s"),
        ("shop.S3Error: no cus_NffrFeUfNV for a.b@example.com", "shop.S3Error: no * for *"),
        ("no job 3f2b8c1e-9d4a-4e7b-8c1f-2a6d5e4b3c2a at 10.0.0.7:5432", "no job * at *"),
        ("KeyError: 'amount'", "KeyError: 'amount'"),
        ("https://example.com answered 503", "https://example.com answered 503"),
        ("HTTP Error 429: wait 30 s", "HTTP Error 429: wait * s"),
        ("the command failed: exit code 137", "the command failed: exit code 137"),
        ("no such postal code 75011", "no such postal code *"),
        ("x" * 300, "x" * 200),
        ("", ""),
    ],
)
def test_a_pattern_drops_ids_and_numbers_and_keeps_statuses(error, pattern):
    assert pattern_of(error) == pattern


def test_encoded_errors_share_a_group():
    class Reversing:
        def encode(self, data):
            return data[::-1]

    errors = [codecs.encode_text(Reversing(), f"no order {n} ÿ?>" * n, 4096) for n in range(1, 30)]
    assert set(map(pattern_of, errors)) == {"[encoded]"}


def test_the_id_of_a_group_is_stored_and_so_never_changes():
    assert group_of("default", "job", "no order 7") == "77eeadcb0a2d6574"
