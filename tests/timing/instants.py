from datetime import UTC, datetime, timedelta
from itertools import islice

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


def us(text):
    return (datetime.fromisoformat(text) - EPOCH) // MICROSECOND


def upcoming(calendar, after, count):
    ticks = islice(calendar.ticks(us(after)), count)
    return [f"{EPOCH + tick * MICROSECOND:%FT%TZ}" for tick in ticks]
