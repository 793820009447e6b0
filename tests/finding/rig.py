"""A virtual cluster with finished tasks, and what a search of it should find."""

import asyncio

from tests.gateway.rig import seconds, state_name

FAILED = "STATE_FAILED"
ERRORS = "TimeoutError: order {} took 30.5 s", "KeyError: 'amount'"


def age(count_s):
    return {"age": seconds(count_s)}


def made_us(task):
    return task.create_time.ToMicroseconds()


def finished_us(task):
    return task.finish_time.ToMicroseconds()


def ids_by(time_us, tasks, sort="SORT_NEWEST"):
    sign = -1 if sort == "SORT_NEWEST" else 1
    return [task.id for task in sorted(tasks, key=lambda task: (sign * time_us(task), task.id))]


async def found(rig, **filters):
    return [task.id for task in await rig.list_all(**filters)]


async def groups(rig, **fields):
    listed, token = [], ""
    while True:
        page = await rig.call("ListDeadLetterGroups", page_token=token, **fields)
        listed += page.groups
        if not (token := page.next_page_token):
            return listed


async def finish_all(rig, error=None):
    """Runs what is due. Two tasks in three fail, or all of them if an error is given."""
    while tasks := await rig.lease(100):
        for number, task in enumerate(sorted(tasks, key=lambda task: task.id)):
            await asyncio.sleep(0.001 * (number % 2))  # so that some finish together, and some not
            if error is None and number % 3 == 2:
                await rig.complete(task)
            else:
                text = error or ERRORS[number % 3].format(number)
                await rig.complete(task, "FAILED_PERMANENTLY", error=text)


async def fill(rig, prefix="t", count=12, **options):
    """Makes tasks of two customers, some with keys, and finishes all but one."""
    for customer in "ab":
        traits = {"options": {"labels": {"customer": customer}, **options}}
        await rig.submit_all((f"{prefix}{customer}{n}" for n in range(count)), **traits)
        await rig.submit_all((f"{prefix}-own{n}" for n in range(3)), key=customer, **traits)
        await asyncio.sleep(0.001)
    await rig.submit(f"{prefix}-later", delay=seconds(10**6))
    await finish_all(rig)
    await asyncio.sleep(0.01)


async def assert_findable(rig):
    """Every index gives what a list by id, which uses none of them, says it should."""
    tasks = await rig.list_all()
    failed = [task for task in tasks if state_name(task) == "FAILED"]
    assert await found(rig, sort="SORT_NEWEST", page_size=17) == ids_by(made_us, tasks)
    finished = [task for task in tasks if task.HasField("finish_time")]
    assert await found(rig, finished_since=age(10**7)) == ids_by(finished_us, finished)
    of_a = ids_by(finished_us, [t for t in failed if t.options.labels.get("customer") == "a"])
    assert await found(rig, state=FAILED, labels={"customer": "a"}, sort="SORT_NEWEST") == of_a
    own = [task.id for task in tasks if task.id.endswith("~~t-own1")]
    assert await found(rig, id="t-own1") == own
    grouped = []
    for group in await groups(rig):
        members = await rig.list_all(error_group=group.id)
        assert (group.count, group.last_time) == (len(members), members[0].finish_time)
        assert group.first_time == members[-1].finish_time
        grouped += [task.id for task in members]
    assert sorted(grouped) == [task.id for task in failed]
    return failed
