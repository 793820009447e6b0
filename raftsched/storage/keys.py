r"""The key layout of a replica's state store, and the functions that build and parse keys.

    m                                  the last applied log entry and the membership
    n                                  the partition's counters
    !                                  present while a restore is under way
    !!                                 how far the latest restore has got
    !t                                 the fencing token as of the latest restore or recovery
    !l                                 the stretch of history that was lost then
    !n KEY                             what is known of a linked task or a schedule since then
    !s                                 the latest split of this partition
    !x                                 a split that is committed, until the state has been divided
    !i                                 how far older tasks have been entered under N, I and U
    t tenant \0 id                     a task's record
    l tenant \0 label \0 value \0 id   the label index
    x tenant \0 state id               the index of waiting, paused and failed tasks
    c tenant \0 queue                  a queue's counts
    w tenant \0 queue \0 type \0 priority
                                       how many such tasks have not finished
    r tenant \0 queue \0 type          how many such tasks are running
    o tenant                           the permits that are lent out, in the tenant's home partition
    p tenant \0 queue                  a copy of a queue's key limits
    b tenant \0 queue \0 key           what a key has running, its bucket and its turns
    V tenant \0 queue                  a copy of a queue's `ordered` setting
    Q tenant \0 queue \0 key ~         a key's head in an ordered queue, and how many tasks it has
    P tenant \0 queue \0 key ~ rank id a task's place in its key's order
    W tenant \0 queue \0 key ~         the dead letter that holds a key
    z tenant                           what a tenant holds, as its quotas count it
    y day tenant                       what it used on a day
    d tenant \0 queue                  a copy of a queue's defaults, for the runs of schedules
    q tenant \0 id \0 request          a remembered request's outcome
    s tenant \0 name                   a schedule's record
    k tenant \0 name ~ run             a stretch of skipped ticks, named like its last tick's run
    f tenant \0 name                   a workflow's record
    v tenant \0 name                   its graph
    i tenant \0 id \0 b generation     a task's payload, if it is large
    i tenant \0 id \0 p                a run's graph, or a broadcast's workers
    i tenant \0 id \0 n place          what a task knows of one of its dependencies
    i tenant \0 id \0 d number         one of its dependents
    i tenant \0 id \0 r place task     present if that dependent has another root
    i tenant \0 id \0 e position       an entry of its journal
    i tenant \0 id \0 x kind count name
                                       that entry's position
    i tenant \0 id \0 c                which of the children in its journal have ended, and how
    i tenant \0 id \0 f                which of their failures its function has been shown
    i tenant \0 id \0 m                the signals in its mailbox
    i tenant \0 id \0 s number         a signal's payload
    a tenant \0 id \0 place            present while a dependency with another root has not ended
    j tenant \0 id \0 token            an attempt's log
    u tenant \0 queue                  the arrivals among a queue's dead letters, while it has any
    B tenant \0 minute queue           how many timers fall due in each second of that minute
    G tenant \0 rule                   how many schedules tick by a rule, into a queue
    H tenant \0 queue                  how long a queue's tasks take
    N tenant \0 TIMELINE \0 second part
                                       ids by time; see `core/finding/timelines.py`
    I tenant \0 name \0 id             a keyed task, by its id without the key
    U tenant \0 group                  how many dead letters a group has
    h INDEX                            an index's head
    INDEX bucket offset serial         a segment of an index: keys that share a millisecond

where INDEX is one of

    T                                  timers, by due time
    R tenant \0 queue \0 type \0 \0 priority handling
                                       a lane's ready tasks, by due time
    K tenant \0 queue \0 type \0 key \0 priority handling
                                       the same for one key, in a queue with key limits
    R tenant \0 queue \0 type \0 ~ \0 priority handling
                                       a line: the names of such lanes, by when their turns come
    R tenant \0 queue \0 type \0 ~ addressee \0 priority handling
                                       the copies of broadcasts that are for one worker
    L tenant \0 queue \0               tasks that are due, and behind others in their key's order
    O tenant \0 queue \0 type \0 kind   parents that are due to make their children
    J                                  pending work on graphs that did not fit in its log entry
    M slot                             the outbox: dependency messages for that slot's tasks
    S tenant \0 session \0             a worker session's leases, by when they time out
    C                                  schedules, by when their next tick is due
    D                                  start deadlines
    E                                  history, by when it is swept

Names and ids hold no control characters, so no index's name is a prefix of another's. A new kind of
key needs a rule in `core/splits/rows.py`, which says where a split puts it.

The catalog's store has `m`, `!` and `!!`, and

    g                                  the cluster map
    e kind \0 (part \0)*               a record that every node caches, by the parts of its name
    u kind \0 (part \0)*               a record that no node caches
    a kind \0 (part \0)?               how many there are of a kind, or under a first part
    o, v                               its version: the epoch, and the number of changes
    j number                           the journal: which cached records that change touched
    q digest                           a remembered write's outcome
    E time digest                      when that outcome is forgotten
"""

import struct

POSITION = b"m"
CLUSTER_MAP = b"g"
COUNTERS = b"n"
RESTORING = b"!"
RESTORE_PROGRESS = b"!!"
TOKEN_AT_LOSS = b"!t"
LOST_STRETCH = b"!l"
LAST_SPLIT = b"!s"
SEALED = b"!x"
INDEXING = b"!i"
TASKS = b"t"
SCHEDULES = b"s"
HEADS = b"h"

TIMERS = b"T"
READY = b"R"
KEY_LANES = b"K"
SESSIONS = b"S"
SHARED_SESSIONS = b"S+"  # of workers that serve several tenants
TICKS = b"C"
DEADLINES = b"D"
HISTORY = b"E"

OPENINGS = b"O"
PENDING_WORK = b"J"
OUTBOX = b"M"
WORKFLOWS = b"f"
BESIDE_TASKS = b"i"
ASKS = b"a"
COUNTS = b"c"
HOLDINGS = b"z"
LOGS = b"j"
DEAD_LETTERS = b"u"
TIMELINES = b"N"
OWN_IDS = b"I"
ERROR_GROUPS = b"U"
DUE = b"B"
RULES = b"G"
RUN_TIMES = b"H"
RUNNING = b"r"
KEYED_QUEUES = b"p"
KEY_STATES = b"b"
ORDERED_QUEUES = b"V"
KEY_ORDERS = b"Q"
PLACES = b"P"
HELD_KEYS = b"W"
BEHIND = b"L"
LINE = "~"  # This stands in place of a key, which never holds the character.

CACHED_RECORDS = b"e"
OTHER_RECORDS = b"u"
RECORD_COUNTS = b"a"
CATALOG_EPOCH = b"o"
CATALOG_CHANGES = b"v"

BUCKET_MS = 5 * 60 * 1000
_SEGMENT_SUFFIX = struct.Struct(">IIQ")
_SEGMENT_SUFFIX_SIZE = _SEGMENT_SUFFIX.size


def end_of(prefix: bytes) -> bytes:
    """A key after all that begin with the prefix. Neither UTF-8 nor a bucket begins with 0xff."""
    return prefix + b"\xff"


def tasks_of(tenant: str) -> bytes:
    return f"t{tenant}\0".encode()


def task(tenant: str, task_id: str) -> bytes:
    return f"t{tenant}\0{task_id}".encode()


def id_of(task_key: bytes) -> str:
    return task_key.partition(b"\0")[2].decode()


def root_of(task_key: bytes) -> str:
    return id_of(task_key).partition("~")[0]


def tenant_of(task_key: bytes) -> str:
    return task_key[1:].partition(b"\0")[0].decode()


def child(task_key: bytes, name: str) -> bytes:
    return b"%b~%b" % (task_key, name.encode())


def parent(child_key: bytes) -> bytes:
    return child_key.rpartition(b"~")[0]


def payload(task_key: bytes, generation: int) -> bytes:
    return b"i%b\0b%b" % (task_key[1:], generation.to_bytes(8))


def plan(task_key: bytes) -> bytes:
    return b"i%b\0p" % task_key[1:]


def dependency(task_key: bytes, position: int) -> bytes:
    return b"i%b\0n%b" % (task_key[1:], position.to_bytes(4))


def dependent(task_key: bytes, number: int) -> bytes:
    return b"i%b\0d%b" % (task_key[1:], number.to_bytes(4))


def registration(task_key: bytes, dependent_key: bytes, position: int) -> bytes:
    return b"i%b\0r%b%b" % (task_key[1:], position.to_bytes(4), dependent_key)


def journal_entry(task_key: bytes, position: int) -> bytes:
    return b"i%b\0e%b" % (task_key[1:], position.to_bytes(8))


def journal_name(task_key: bytes, kind: int, name: str, count: int) -> bytes:
    return b"i%b\0x%c%b%b" % (task_key[1:], kind, count.to_bytes(4), name.encode())


def started(task_key: bytes) -> bytes:
    return b"i%b\0c" % task_key[1:]


def shown_failures(task_key: bytes) -> bytes:
    return b"i%b\0f" % task_key[1:]


def mailbox(task_key: bytes) -> bytes:
    return b"i%b\0m" % task_key[1:]


def signal(task_key: bytes, number: int) -> bytes:
    return b"i%b\0s%b" % (task_key[1:], number.to_bytes(8))


def ask(task_key: bytes, position: int) -> bytes:
    return b"a%b\0%b" % (task_key[1:], position.to_bytes(4))


def since_loss(key: bytes) -> bytes:
    return b"!n" + key


def outbox(slot: int) -> bytes:
    return OUTBOX + slot.to_bytes(2)


def slot_of_outbox(index: bytes) -> int:
    return int.from_bytes(index[1:])


def workflow(tenant: str, name: str) -> bytes:
    return f"f{tenant}\0{name}".encode()


def workflow_graph(tenant: str, name: str) -> bytes:
    return f"v{tenant}\0{name}".encode()


def opening(tenant: str, queue: str, task_type: str, kind: int) -> bytes:
    return f"O{tenant}\0{queue}\0{task_type}\0{kind:c}".encode()


def parts_of_opening(index: bytes) -> tuple[str, str, str, int]:
    tenant, queue, task_type = index[1:-2].decode().split("\0")
    return tenant, queue, task_type, index[-1]


def label_index(tenant: str, label: str, value: str) -> bytes:
    return f"l{tenant}\0{label}\0{value}\0".encode()


def state_index(tenant: str, state: int) -> bytes:
    return f"x{tenant}\0{state:c}".encode()


def own_id_index(tenant: str, own_id: str) -> bytes:
    return f"I{tenant}\0{own_id}\0".encode()


def listed(index: bytes, task_key: bytes) -> bytes:
    """A task's entry in an index by label, state or own id."""
    return index + task_key.partition(b"\0")[2]


def counts(tenant: str, queue: str) -> bytes:
    return f"c{tenant}\0{queue}".encode()


def of_tenant(space: bytes, tenant: str, rest: str = "") -> bytes:
    return space + f"{tenant}\0{rest}".encode()


def tenant_and_queue(key: bytes) -> tuple[str, str]:
    """The tenant and queue of any key or index that begins with them."""
    tenant, queue, *_ = key[1:].split(b"\0", 2)
    return tenant.decode(), queue.decode()


def log(task_key: bytes, token: int) -> bytes:
    return b"j%b\0%b" % (task_key[1:], token.to_bytes(8))


def due(tenant: str, minute: int, queue: str = "") -> bytes:
    return b"B%b\0%b%b" % (tenant.encode(), minute.to_bytes(5), queue.encode())


def minute_and_queue(due_key: bytes) -> tuple[int, str]:
    rest = due_key.partition(b"\0")[2]
    return int.from_bytes(rest[:5]), rest[5:].decode()


def pending_of(tenant: str) -> bytes:
    return f"w{tenant}\0".encode()


def pending(tenant: str, queue: str, task_type: str, priority: int) -> bytes:
    return f"w{tenant}\0{queue}\0{task_type}\0{priority:c}".encode()


def pending_in(tenant: str, queue: str) -> bytes:
    return f"w{tenant}\0{queue}\0".encode()


def parts_of_pending(key: bytes) -> tuple[str, str, str]:
    tenant, queue, task_type, _ = key[1:].decode().split("\0")
    return tenant, queue, task_type


def running_of(tenant: str) -> bytes:
    return f"r{tenant}\0".encode()


def running(tenant: str, queue: str, task_type: str) -> bytes:
    return f"r{tenant}\0{queue}\0{task_type}".encode()


def parts_of_running(key: bytes) -> tuple[str, str, str]:
    tenant, queue, task_type = key[1:].decode().split("\0")
    return tenant, queue, task_type


def ledger(tenant: str) -> bytes:
    return f"o{tenant}".encode()


def keyed_queue(tenant: str, queue: str) -> bytes:
    return f"p{tenant}\0{queue}".encode()


def parts_of_keyed_queue(key: bytes) -> tuple[str, str]:
    tenant, queue = key[1:].decode().split("\0")
    return tenant, queue


def key_state(tenant: str, queue: str, key: str) -> bytes:
    return f"b{tenant}\0{queue}\0{key}".encode()


def of_queue(space: bytes, tenant: str, queue: str) -> bytes:
    return space + f"{tenant}\0{queue}\0".encode()


def ordered_queue(tenant: str, queue: str) -> bytes:
    return f"V{tenant}\0{queue}".encode()


def key_order(tenant: str, queue: str, key: str) -> bytes:
    """It ends as the key does in a task's id, so that keys sort as their tasks do."""
    return f"Q{tenant}\0{queue}\0{key}~".encode()


def places(tenant: str, queue: str, key: str) -> bytes:
    return f"P{tenant}\0{queue}\0{key}~".encode()


def held_key(tenant: str, queue: str, key: str) -> bytes:
    return f"W{tenant}\0{queue}\0{key}~".encode()


def behind(tenant: str, queue: str) -> bytes:
    return f"L{tenant}\0{queue}\0".encode()


def holdings(tenant: str) -> bytes:
    return f"z{tenant}".encode()


def usage(day: int, tenant: str) -> bytes:
    return b"y" + day.to_bytes(4) + tenant.encode()


def day_and_tenant_of_usage(key: bytes) -> tuple[int, str]:
    return int.from_bytes(key[1:5]), key[5:].decode()


def queue_defaults(tenant: str, queue: str) -> bytes:
    return f"d{tenant}\0{queue}".encode()


def request(task_key: bytes, request_id: bytes) -> bytes:
    return b"q" + task_key[1:] + b"\0" + request_id


def schedule(tenant: str, name: str) -> bytes:
    return f"s{tenant}\0{name}".encode()


def run(schedule_key: bytes, run_name: bytes) -> bytes:
    """The key of the task that is one of a schedule's runs."""
    return b"t%b~%b" % (schedule_key[1:], run_name)


def schedule_and_run(task_key: bytes) -> tuple[bytes, bytes]:
    root, _, run_name = task_key.partition(b"~")
    return b"s" + root[1:], run_name


def skip(schedule_key: bytes, run_name: bytes) -> bytes:
    return b"k%b~%b" % (schedule_key[1:], run_name)


def lane(tenant: str, queue: str, task_type: str, key: str, priority: int, handling: int) -> bytes:
    return f"R{tenant}\0{queue}\0{task_type}\0{key}\0{priority:c}{handling:c}".encode()


def key_lane(shared_lane: bytes, key: str) -> bytes:
    return KEY_LANES + shared_lane[1:-3] + key.encode() + shared_lane[-3:]


def line_of(key_lane: bytes) -> bytes:
    tenant, queue, task_type, _, priority, handling = parts_of_lane(key_lane)
    return lane(tenant, queue, task_type, LINE, priority, handling)


def lanes_of(tenant: str, *queue: str) -> bytes:
    return READY + "\0".join((tenant, *queue, "")).encode()


def parts_of_lane(index: bytes) -> tuple[str, str, str, str, int, int]:
    tenant, queue, task_type, key = index[1:-3].decode().split("\0")
    return tenant, queue, task_type, key, index[-2], index[-1]


def session(tenant: str, session_id: str) -> bytes:
    return f"S{tenant}\0{session_id}\0".encode()


def addressee(session_name: bytes) -> str:
    """The name that takes the place of a key in lanes whose tasks are for this session alone."""
    return LINE + session_name[1:-1].decode().replace("\0", " ")


def is_addressed(index: bytes) -> bool:
    return index.startswith(READY) and b" " in index


def addressee_of(index: bytes) -> bytes:
    return session(*parts_of_lane(index)[3].removeprefix(LINE).split(" "))


def segment(index: bytes, time_ms: int, serial: int = 0) -> bytes:
    return index + _SEGMENT_SUFFIX.pack(time_ms // BUCKET_MS, time_ms % BUCKET_MS, serial)


def index_of(segment_key: bytes) -> bytes:
    return segment_key[:-_SEGMENT_SUFFIX_SIZE]


def time_ms_of(segment_key: bytes) -> int:
    bucket, offset_ms, _ = _SEGMENT_SUFFIX.unpack(segment_key[-_SEGMENT_SUFFIX_SIZE:])
    return int(bucket * BUCKET_MS + offset_ms)


def moved(segment_key: bytes, index: bytes) -> bytes:
    """The key of the segment with the same time and serial in another index."""
    return index + segment_key[-_SEGMENT_SUFFIX_SIZE:]


def catalog_record(space: bytes, kind: str, *name: str) -> bytes:
    return space + "\0".join((kind, *name, "")).encode()


def parts_of_catalog_record(key: bytes) -> list[str]:
    return key[1:-1].decode().split("\0")


def journal(number: int) -> bytes:
    return b"j" + number.to_bytes(8)


def catalog_request(digest: bytes) -> bytes:
    return b"q" + digest


def catalog_request_expiry(time_ms: int, digest: bytes) -> bytes:
    return HISTORY + time_ms.to_bytes(8) + digest
