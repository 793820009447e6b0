"""A workload on a queue with every kind of limit, with bursts of more work than they allow."""

from collections.abc import Iterator

from jepsen.history import Answer, Call, Event, Leased, Limit, Probe, Under, Verb
from jepsen.recorder import now_us
from jepsen.rig.processes import wait_for
from jepsen.workloads.handlers import limited_work
from jepsen.workloads.session import Session, due_in_us, instant
from jepsen.workloads.workload import Workload
from raftsched import Client, ids

QUEUE = "limited"
KEYS = [f"customer{number}" for number in range(8)]
MOST_RUNNING = 4
PER_S, BURST = 12, 4
KEY_PER_S, KEY_BURST = 4, 2
PROBE_S = 2


class Limited(Workload):
    name = "limits"
    threads = 1
    steps_per_s = 1.5
    exercises = ("never_above_limit", "within_rate", "no_permit_leaked")

    def __init__(self) -> None:
        self._tasks: list[str] = []

    def configure(self, client: Client) -> Iterator[Event]:
        began_us = now_us()
        client.set_type(limited_work.name, rate=f"{PER_S}/s", burst=BURST)
        client.set_queue(
            QUEUE,
            max_running=MOST_RUNNING,
            key_max_running=1,
            key_rate=f"{KEY_PER_S}/s",
            key_burst=KEY_BURST,
        )
        call = began_us, now_us(), Answer.OK
        yield Limit("the type", *call, per_s=PER_S, burst=BURST)
        yield Limit("the queue", *call, max_running=MOST_RUNNING)
        for key in KEYS:
            yield Limit(key, *call, max_running=1, per_s=KEY_PER_S, burst=KEY_BURST)

    def step(self, session: Session) -> None:
        random = session.random
        if random.random() < 0.1:
            most = random.randint(2, MOST_RUNNING)
            began_us, answer, _ = session.call(lambda c: c.set_queue(QUEUE, max_running=most))
            session.recorder.record(Limit("the queue", began_us, now_us(), answer, most))
        due_us, duration_s = due_in_us(0.3), random.choice([0, 0.3])
        for _ in range(random.randint(1, 8)):
            key, name = random.choice(KEYS), f"limited{len(self._tasks)}"
            self._tasks.append(task_id := ids.keyed_id(key, name))
            session.recorder.record(Under(task_id, ("the queue", "the type", key)))
            session.submit(limited_work.options(id=name, key=key).new_task(duration_s), due_us)

    def read_back(self, client: Client, settle_s: float) -> Iterator[Event]:
        def is_idle() -> bool:
            return not any(q.pending + q.running for q in client.queues() if q.name == QUEUE)

        began_us = now_us()
        client.set_queue(QUEUE, max_running=MOST_RUNNING)
        yield Limit("the queue", began_us, now_us(), Answer.OK, MOST_RUNNING)
        wait_for(is_idle, settle_s, 0.25)
        for task in client.get_many(self._tasks).values():
            yield from Leased.all_of(task)
        probes, due_us = [], due_in_us(0.5)
        for key in KEYS[:MOST_RUNNING]:
            began_us, payload = now_us(), {"duration_s": PROBE_S}
            task = client.submit(
                limited_work.name, payload, key=key, at=instant(due_us), queue=QUEUE
            )
            probes.append(task.id)
            yield Under(task.id, ("the queue", "the type", key))
            yield Call(Verb.SUBMIT, task.id, began_us, now_us(), Answer.OK, due_us=due_us)
        yield Probe("the queue", tuple(probes))
