"""No new request or kind of key can be forgotten by splits."""

import re
from typing import get_args

from raftsched.core.splits import rows
from raftsched.ids import slot_of
from raftsched.node import messages
from raftsched.node.leader.leasing.messages import Attach, CompleteSoon
from raftsched.node.splits import ownership
from raftsched.storage import keys

# These are about a session or the partition as it is, or only add up for monitoring.
NAME_NO_SLOT = {
    *("WatchOffers", "Lease", "Renew", "SetCredit", "Lent", "GetQuotaAccount"),
    *("ReadCounters", "ReadHolders", "ReadBacklogs", "ReadDeadLetters", "ReadTime"),
    "ReadOrderSummaries",
}


def test_every_request_to_a_leader_says_which_slots_it_is_about():
    checked = {*ownership.BATCHES, *ownership.SINGLES, *ownership.WHOLES}
    checked |= {Attach, CompleteSoon}
    others = {kind.__name__ for kind in set(get_args(messages.LeaderRequest)) - checked}
    assert others == NAME_NO_SLOT


def test_every_kind_of_key_has_a_rule():
    layout = keys.__doc__.partition("The catalog's store")[0]
    kinds = set("".join(re.findall(r"^    (\S)[ !a-z]", layout, re.MULTILINE)).encode())
    sets = rows.BY_ID, rows.SEGMENTS, rows.RECOUNTED, rows.BY_QUEUE, rows.SHARED, rows.PARENTS
    assert kinds == set(b"lxobhIPQW").union(*sets, rows.TIMELINES)


def test_a_row_has_the_slot_of_its_task():
    task_id = "kéy~~id~step"
    task, lane = keys.task("acme", task_id), keys.lane("acme", "q", "job", "", 3, 1)
    named = [
        *(task, keys.request(task, b"a\0~b"), keys.log(task, 126), keys.since_loss(task)),
        keys.listed(keys.label_index("acme", "a", "b~c"), task),
        keys.listed(keys.state_index("acme", 6), task),
        keys.listed(keys.own_id_index("acme", "id~step"), task),
        keys.key_state("acme", "q", "kéy"),
        keys.key_lane(lane, "kéy"),
        *(keys.key_order("acme", "q", "kéy"), keys.held_key("acme", "q", "kéy")),
        keys.places("acme", "q", "kéy") + b"\0~\xff" + task_id.encode(),
        keys.schedule("acme", "kéy"),
    ]
    assert {rows.slot_of_row(key) for key in named} == {slot_of("acme", task_id)}
    assert rows.slot_of_row(keys.ledger("acme")) == slot_of("acme", "")
    assert rows.slot_of_row(keys.key_lane(lane, "")) is None
