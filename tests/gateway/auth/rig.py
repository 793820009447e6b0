"""A cluster on virtual time whose nodes have certificates, and so take no call without a token."""

from datetime import timedelta

from raftsched.certificates import proof
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Holder, instant
from raftsched.node.network.certificate import NodeCertificate

YEAR = timedelta(days=365)


def proof_by(rig, authority, holder=Holder.OPERATOR):
    now = instant(rig.now_us())
    return proof.sign(authority.issue(holder, "ada", [], now, YEAR), now)


async def secure(rig, directory, partitions=3):
    """Start the cluster. The rig's own calls then go by an admin's token."""
    now = instant(rig.now_us())
    authority = Authority.create(now, YEAR)
    authority.issue(Holder.NODE, "node", [], now, YEAR).write(directory)
    for machine in rig.machines:
        machine.certificate = NodeCertificate(directory, machine)
        machine.start()
    rig.token = proof_by(rig, authority)
    await rig.call("InitCluster", partitions=partitions)
    rig.token = await token_for(rig, "admin")
    return authority


async def token_for(rig, role, name=None, **scopes):
    roles = [f"ROLE_{each.upper()}" for each in role.split()]
    return (await rig.call("CreateToken", name=name or role, roles=roles, **scopes)).secret
