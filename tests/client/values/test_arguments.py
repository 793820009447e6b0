"""Each value goes through the SDK's encoding and the worker's decoding, with no cluster between."""

import enum
import functools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

import raftsched
from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_FAILED_PERMANENTLY, OUTCOME_SUCCEEDED
from raftsched.worker import Handler
from raftsched.worker.execution.invoke import run_sync
from tests.client.scripted import InstantTransport
from tests.client.values import postponed_handlers
from tests.worker.scripted import leased

ID = UUID(int=7)
PARIS = ZoneInfo("Europe/Paris")
NONE = "no annotation"


class Colour(enum.Enum):
    RED = "red"


class Rate(enum.Enum):
    HALF = 0.5
    BOTH = (1, 2)


class Card(pydantic.BaseModel, strict=True):
    id: UUID = pydantic.Field(ID, alias="cardId")
    limit: Decimal = Decimal(0)


class Price(pydantic.BaseModel, frozen=True):
    net: Decimal = pydantic.Field(alias="netPrice")
    rate: float = 0
    note: str | Decimal = ""


Prices = pydantic.RootModel[list[Decimal]]


class Reading(pydantic.BaseModel):
    value: Any = None


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclass
class Order:
    amount: Decimal
    cards: list[Card] = field(default_factory=list)


@dataclass
class RushOrder(Order):
    hours: int = 1


@dataclass
class Refund:
    reason: str


@dataclass
class Event:
    what: Order | Refund
    tags: frozenset[str] = frozenset()


class Point(msgspec.Struct):
    x: int


class Pair(NamedTuple):
    day: date
    count: int


class Row(TypedDict):
    day: date


class Opaque:
    pass


class Probe:
    """A handler of one argument, which keeps what it is given."""

    def __init__(self, annotation):
        def take(value):
            self.got = value

        if annotation is not NONE:
            take.__annotations__ = {"value": annotation}
        self.app, self.transport = raftsched.App(), InstantTransport()
        self.take = self.app.task(take)

    def payload_of(self, value):
        with self.app.using(raftsched.Client(transport=self.transport)):
            return self.take.submit(value).raw_payload

    def run(self, payload):
        return run_sync(self.take.handler, leased("take", payload=payload))


def payload_of(task_function, *args, **kwargs):
    transport = InstantTransport()
    raftsched.Client(transport=transport).submit_many([task_function.new_task(*args, **kwargs)])
    return transport.requests[0].tasks[0].payload


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Decimal, Decimal("10.10")),
        (Colour, Colour.RED),
        (list[Rate], [Rate.HALF, Rate.BOTH]),
        (dict[int, int], {2: 1, 1: 2}),
        (dict[UUID, set[Colour]], {ID: {Colour.RED}}),
        (bytes, b"\xff\x00"),
        (datetime, datetime(2030, 1, 1, 9)),  # noqa: DTZ001
        (datetime, datetime(2030, 1, 1, 9, 0, 0, 1, tzinfo=UTC)),
        (time, time(9, 30)),
        (timedelta, timedelta(days=-1, microseconds=1)),
        (tuple[int, ...], (1, 2)),
        (tuple[date, Decimal], (date(2030, 1, 1), Decimal(1))),
        (frozenset[str], frozenset("a")),
        (Path, Path("/a b")),
        (int, 10**30),
        (str, "007"),
        (str | None, "null"),
        (int | str, "7"),
        (Decimal | None, None),
        (Decimal | str, "007"),
        (bytes | str, "abcd"),
        (date | datetime, datetime(2030, 1, 1, tzinfo=UTC)),
        (Literal["a", 1], 1),
        (NewType("Cents", int), 7),
        (Annotated[int, msgspec.Meta(gt=0), []], 1),
        (Order, Order(Decimal(1), [Card(limit=Decimal("0.10"))])),
        (dict[str, list[Card | None]], {"a": [Card(), None]}),
        (Card | Reading, Card()),
        (list[Order | Refund], [Refund("late"), Order(Decimal(1))]),
        (Event, Event(Refund("late"), frozenset("a"))),
        (Point, Point(1)),
        (Pair, Pair(date(2030, 1, 1), 2)),
        (Row, {"day": date(2030, 1, 1), "more": 1.5}),
        (Iterable[Decimal], [Decimal(1)]),
        (Any, {"a": [1, 1.5, None, True]}),
        (object, [1]),
        (NONE, {"b": "null", "a": 1}),
    ],
    ids=str,
)
def test_an_argument_arrives_as_it_was_sent(annotation, value):
    probe = Probe(annotation)
    payload = probe.payload_of(value)
    assert list(json.loads(payload)) == ["value"]
    assert probe.run(payload).error == ""
    assert repr(probe.got) == repr(value)


def test_a_time_that_its_zone_repeats_arrives_as_the_same_instant():
    second = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=PARIS)
    probe = Probe(list[datetime])
    probe.run(probe.payload_of([second]))
    assert probe.got == [datetime(2030, 10, 27, 1, 30, tzinfo=UTC)]


@pytest.mark.parametrize(
    ("annotation", "form", "value"),
    [
        (Decimal, 0.1, Decimal("0.1")),
        (Colour, "red", Colour.RED),
        (list[Order], [{"amount": "1"}], [Order(Decimal(1))]),
    ],
)
def test_a_value_may_be_given_in_its_json_form(annotation, form, value):
    probe = Probe(annotation)
    probe.run(probe.payload_of(form))
    assert probe.got == value


def test_a_tuple_fits_a_parameter_that_takes_any_sequence():
    probe = Probe(Sequence[Decimal])
    probe.run(probe.payload_of((Decimal(1),)))
    assert probe.got == [Decimal(1)]


def test_a_set_is_written_in_an_order_that_every_process_shares():
    event = Event(Refund("late"), frozenset("hgfedcba"))
    sent = json.loads(Probe(dict[int, Event]).payload_of({1: event}))
    assert sent["value"]["1"]["tags"] == list("abcdefgh")


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (NONE, Decimal(10), r"would arrive as '10'; annotate .* `value: Decimal`"),
        (NONE, (1, 2), r"would arrive as \[1, 2\]"),
        (NONE, {1: 2}, "would arrive as {'1': 2}"),
        (NONE, Card(), "`value: Card`"),
        (Any, b"x", "would arrive as"),
        (dict[str, Any], {"a": [ID]}, "would arrive as"),
        (str, Colour.RED, "pass a value that fits `value: str`"),
        (int, "7", "would arrive as 7"),
        (int, "seven", "Expected `int`"),
        (bytes, "abcd", "would arrive as b'i"),
        (float, 2**53 + 1, "would arrive as 9007199254740992.0"),
        (Decimal, Decimal("sNaN"), "would arrive as"),
        (Decimal | str, Decimal(7), "would arrive as '7'"),
        (Order, RushOrder(Decimal(1)), "Order has no field 'hours'"),
        (Login, Login(password="secret"), "would arrive as"),
        (Reading, Reading(value=Decimal(1)), "would arrive as"),
        (float, math.nan, "no NaN or infinity; write None"),
        (float | None, math.inf, "no NaN or infinity"),
        (list[Reading], [Reading(value=-math.inf)], "no NaN or infinity"),
        (Opaque, Opaque(), "cannot hold a value of type Opaque"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_value_that_would_not_come_back_equal_is_not_sent(annotation, value, message):
    probe = Probe(annotation)
    with pytest.raises(raftsched.InvalidArgument, match=f"take: argument 'value'.*{message}"):
        probe.payload_of(value)
    assert probe.transport.requests == []


def test_text_that_is_not_unicode_is_not_sent():
    with pytest.raises(raftsched.InvalidArgument, match="take: the arguments must fit JSON"):
        Probe(str).payload_of("\ud800")


def test_in_a_bulk_such_a_value_is_refused_alone():
    take, client = Probe(NONE).take, raftsched.Client(transport=InstantTransport())
    with pytest.raises(raftsched.BatchError) as error:
        client.submit_many(take.new_task(each) for each in (1, Decimal(2), 3))
    assert [task.payload for task in error.value.accepted] == [{"value": 1}, {"value": 3}]


def test_no_payload_turns_a_nan_into_null():
    with pytest.raises(raftsched.InvalidArgument, match="no NaN"):
        raftsched.Client(transport=InstantTransport()).submit("any", {1: [None, math.nan]})


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (int, '"7"', 7),
        (int, '"03"', 3),
        (int, "7.0", 7),
        (list[int], '["7", 8]', [7, 8]),
        (float, '"1.5"', 1.5),
        (bool, '"false"', False),
        (str, '"007"', "007"),
        (NONE, '"7"', "7"),
        (timedelta, '"90"', timedelta(seconds=90)),
        (Decimal, "12345678901234567.890", Decimal("12345678901234567.890")),
        (Order, '{"amount": 0.10000000000000000001}', Order(Decimal("0.10000000000000000001"))),
        (Order | Refund, '{"amount": 9.90}', Order(Decimal("9.90"))),
        (list[Card], '[{"limit": 0.1}]', [Card(limit=Decimal("0.1"))]),
        (Card, '{"limit": 9.90}', Card(limit=Decimal("9.90"))),
        (Card | None, '{"limit": 100.00}', Card(limit=Decimal("100.00"))),
        (list[Order | Refund], '[{"amount": 9.90}]', [Order(Decimal("9.90"))]),
        (Price, '{"netPrice": 9.90, "rate": 0.50}', Price(netPrice=Decimal("9.90"), rate=0.5)),
        (Price, '{"netPrice": 1, "note": 2.50}', Price(netPrice=1, note=Decimal("2.5"))),
        (Prices, "[9.90]", Prices([Decimal("9.90")])),
    ],
)
def test_json_from_elsewhere_is_converted_without_loss(annotation, text, value):
    probe = Probe(annotation)
    assert probe.run(b'{"value": %b}' % text.encode()).error == ""
    assert repr(probe.got) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "text", "message"),
    [
        (int, '"seven"', "Expected `int`"),
        (int, "7.5", "Expected `int`"),
        (int, "true", "Expected `int`"),
        (int, '"9007199254740993.0"', "would be rounded"),
        (str, "7", "Expected `str`"),
        (datetime, '"20300101"', "Expected a time"),
        (list[datetime], "[1893456000]", "Expected a time"),
        (Order, '{"amount": 1, "crads": []}', "no field 'crads'"),
        (list[Order], "[{}]", r"`amount` - at `$[0]`"),
        (Card, '{"cardId": 1}', "cardId"),
        (list[Card], '[{"limit": 12345678901234567.89}]', "send it as text"),
        (Price, '{"netPrice": 12345678901234567.89}', "send it as text"),
        (Event, "{}", "what"),
        (Order | Refund, "1", "no member of the union fits"),
        (Opaque, "{}", "cannot be converted to Opaque"),
    ],
)
def test_json_that_does_not_fit_fails_the_attempt_by_name(annotation, text, message):
    probe = Probe(annotation)
    report = probe.run(b'{"value": %b}' % text.encode())
    assert report.outcome == OUTCOME_FAILED and not hasattr(probe, "got")
    assert report.error.startswith("argument 'value' of take does not fit")
    assert message in report.error


def test_defaults_and_keyword_arguments_have_their_types_too():
    @raftsched.App().task
    def total(first: Decimal = Decimal(1), note: str = None, **rest: Decimal):  # noqa: RUF013
        return [first + sum(rest.values()), note]

    payload = payload_of(total, note=None, tax=Decimal("0.20"), rest=Decimal(2))
    assert run_sync(total.handler, leased("total", payload=payload)).result == b'["3.20",null]'


def test_a_partial_or_a_callable_object_is_bound_like_a_function():
    for function in postponed_handlers.Weigher(), functools.partial(postponed_handlers.weigh):
        report = run_sync(Handler("h", function), leased("h", payload=b'{"box": {"kg": "2"}}'))
        assert report.result == b'"4"'


def test_a_postponed_annotation_may_name_what_is_defined_below():
    weigh = postponed_handlers.weigh
    payload = payload_of(weigh, postponed_handlers.Box(Decimal(2)))
    assert run_sync(weigh.handler, leased("weigh", payload=payload)).result == b'"4"'


def test_a_type_that_is_imported_only_for_checking_is_an_error_where_it_is_needed():
    share = postponed_handlers.share
    with pytest.raises(raftsched.BatchError, match=r"'Fraction'.*not under TYPE_CHECKING"):
        payload_of(share, part={"numerator": 1})
    report = run_sync(share.handler, leased("share", payload=b'{"part": {"numerator": 1}}'))
    assert "argument 'part'" in report.error and "TYPE_CHECKING" in report.error
    assert run_sync(share.handler, leased("share", payload=b"{}")).outcome == OUTCOME_SUCCEEDED


def test_a_task_function_of_another_content_type_sends_its_bytes_as_they_are():
    resize = raftsched.App().task(name="resize", content_type="image/png")(lambda image: None)
    assert payload_of(resize, b"\x89PNG") == b"\x89PNG"
    with pytest.raises(raftsched.BatchError, match="must be bytes"):
        payload_of(resize, "text")


def test_a_model_is_a_result():
    report = run_sync(Handler("h", lambda: [Card()]), leased("h"))
    assert json.loads(report.result) == [{"cardId": str(ID), "limit": "0"}]


@pytest.mark.parametrize("result", [math.nan, {"a": [None, math.inf]}, Reading(value=math.nan)])
def test_a_result_with_a_nan_is_no_success(result):
    report = run_sync(Handler("h", lambda: result), leased("h"))
    assert report.outcome == OUTCOME_FAILED_PERMANENTLY and "no NaN" in report.error
