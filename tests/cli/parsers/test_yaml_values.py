"""What is said about a file that is not YAML."""

import pytest

from raftsched.cli.parsers.yaml_values import text_yaml, yaml_errors
from raftsched.errors import InvalidArgument


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("queues:\n  - name:\xa0ledger\n    ordered: true\n", "line 2 has a no-break space"),
        ("queues:\n  - name: ledger\n    ordered:\xa0true\n", "line 3 has a no-break space"),
        ("schedules:\n  - cron: @daily\n", "quote a value that begins with"),
    ],
)
def test_a_mistake_that_is_hard_to_see_is_named(text, hint):
    content = text.encode()
    with pytest.raises(InvalidArgument, match=hint), yaml_errors("a.yaml", content):
        text_yaml().load(content)
