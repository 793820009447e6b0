import pytest

from jepsen.simulator.backups import Backup
from raftsched.errors import Unauthenticated
from tests.gateway.auth.rig import token_for
from tests.gateway.rig import on_cluster
from tests.node.recovery.rig import contents, new_cluster


@on_cluster(1, partitions=1)
async def test_a_restore_brings_no_revoked_token_back_and_frees_its_name(rig):
    secret = await token_for(rig, "viewer", "leaked")
    backup = await Backup.take(rig.send)
    await rig.call("RevokeToken", name="leaked")
    async with new_cluster(1, partitions=1) as new:
        await backup.restore(new.send)
        assert [key for key in contents(new, 0) if b"token" in key] == []
        await token_for(new, "viewer", "leaked")
        new.token = secret
        with pytest.raises(Unauthenticated):
            await new.call("GetCaller")


@on_cluster(1, partitions=1)
async def test_a_restore_keeps_the_tokens_on_request(rig):
    secret = await token_for(rig, "viewer", "app")
    backup = await Backup.take(rig.send)
    async with new_cluster(1, partitions=1) as new:

        async def keeping(method, request):
            if method == "LoadBlock":
                request.keep_tokens = True
            return await new.send(method, request)

        await backup.restore(keeping)
        new.token = secret
        assert (await new.call("GetCaller")).caller.name == "token app"
