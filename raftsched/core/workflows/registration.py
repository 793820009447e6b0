"""Registers and deletes workflows.

The partition that owns a name stores its latest version only.
"""

import hashlib

from msgspec import msgpack

from raftsched.core.machine import recent_requests
from raftsched.core.machine.requests import Refusal, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.schedules.commands import PutEffect
from raftsched.core.workflows.commands import (
    DeleteWorkflow,
    PutWorkflows,
    WorkflowPutResult,
    WorkflowToPut,
    workflow_not_found,
)
from raftsched.core.workflows.records import Workflow, decode_graph, decode_workflow
from raftsched.errors import VersionConflict
from raftsched.storage import keys

_decode_puts = msgpack.Decoder(list[WorkflowPutResult | Refusal]).decode


def judge(wanted: WorkflowToPut, stored: bytes | None) -> WorkflowPutResult | Refusal:
    """The answer that registering this workflow would get. It changes nothing."""
    if wanted.expected_version and (no := _check(wanted.name, stored, wanted.expected_version)):
        return no
    if stored is None:
        return WorkflowPutResult(PutEffect.CREATED, 1)
    old = decode_workflow(stored)
    if old.digest != _digest(wanted.graph):
        return WorkflowPutResult(PutEffect.UPDATED, old.version + 1)
    return WorkflowPutResult(
        PutEffect.UNCHANGED if old.source == wanted.source else PutEffect.UPDATED, old.version
    )


@applies(PutWorkflows)
def put(txn: Transaction, command: PutWorkflows) -> list[WorkflowPutResult | Refusal]:
    workflows = command.workflows
    if txn.format_version < 2 or txn.get(_put_key(command, workflows)) is not None:
        return _put_once(txn, command, workflows)
    # Each workflow's answer is remembered apart, since a split may come before the repeat.
    return [answer for each in workflows for answer in _put_once(txn, command, [each])]


def _put_key(command: PutWorkflows, workflows: list[WorkflowToPut]) -> bytes:
    # One request id may come with several commands.
    request = b"workflow put " + _digest(msgpack.encode((command.request_id, workflows)))
    return keys.request(keys.task(command.tenant, workflows[0].name), request)


def _put_once(
    txn: Transaction, command: PutWorkflows, workflows: list[WorkflowToPut]
) -> list[WorkflowPutResult | Refusal]:
    tenant, request_key = command.tenant, _put_key(command, workflows)
    if (remembered := txn.get(request_key)) is not None:
        earlier: list[WorkflowPutResult | Refusal] = _decode_puts(remembered)
        return earlier
    answers = []
    for wanted in workflows:
        key = keys.workflow(tenant, wanted.name)
        answers.append(answer := judge(wanted, txn.get(key)))
        if isinstance(answer, WorkflowPutResult) and answer.effect is not PutEffect.UNCHANGED:
            digest, steps = _digest(wanted.graph), len(decode_graph(wanted.graph).steps)
            size = len(wanted.graph)
            workflow = Workflow(answer.version, digest, steps, size, txn.now_us, wanted.source)
            txn.counters.holdings[tenant].stored_bytes += size - _size_of(txn.get(key))
            txn.put(key, msgpack.encode(workflow))
            txn.put_large(keys.workflow_graph(tenant, wanted.name), wanted.graph)
    recent_requests.remember_answer(txn, request_key, answers)
    return answers


@applies(DeleteWorkflow)
def delete(txn: Transaction, command: DeleteWorkflow) -> Refusal | None:
    tenant, name = command.tenant, command.name
    request = b"workflow delete " + command.request_id.encode()
    request_key = keys.request(keys.task(tenant, name), request)
    if remembered := recent_requests.recall(txn, request_key):
        return remembered.refusal
    stored = txn.get(keys.workflow(tenant, name))
    if (refusal := _check(name, stored, command.expected_version)) is None:
        txn.counters.holdings[tenant].stored_bytes -= _size_of(stored)
        txn.put(keys.workflow(tenant, name), None)
        txn.put(keys.workflow_graph(tenant, name), None)
    recent_requests.remember(txn, request_key, refusal)
    return refusal


def _check(name: str, stored: bytes | None, expected_version: int) -> Refusal | None:
    if stored is None:
        return Refusal.of(workflow_not_found(name))
    if expected_version in (0, version := decode_workflow(stored).version):
        return None
    return Refusal.of(
        VersionConflict(f"workflow {name!r} has version {version}, not {expected_version}")
    )


def _size_of(stored: bytes | None) -> int:
    return 0 if stored is None else decode_workflow(stored).size


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
