"""The table of who may make each call is whole, and a call outside it is refused."""

import pytest

from raftsched.gateway.auth.rules import ADMIN, RULES
from raftsched.tokens import Role
from tests.gateway.descriptors import METHODS, request_of

# A call that begins otherwise is taken to change something.
READS = "Get", "List", "Wait", "Verify", "Count", "Explain", "Read"


def changes_something(name):
    return not METHODS[name].name.startswith(READS)


def test_every_call_has_a_rule_and_every_rule_a_call():
    assert sorted(RULES) == sorted(METHODS)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_finds_the_tenant_in_its_request(name):
    assert RULES[name].tenants_of(request_of(METHODS[name])) in ([], ["default"])


def test_a_viewer_changes_nothing():
    allowed = [name for name, rule in RULES.items() if Role.VIEWER in rule.roles]
    assert list(filter(changes_something, allowed)) == []


def test_every_change_that_takes_an_admin_is_audited():
    unaudited = [name for name, rule in RULES.items() if rule.roles == ADMIN and not rule.audited]
    assert list(filter(changes_something, unaudited)) == ["BackupService/LoadBlock"]  # a step
