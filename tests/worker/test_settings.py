import pytest

import raftsched
from raftsched.worker import Worker


def app_with(**options):
    app = raftsched.App("127.0.0.1:1")
    app.task(name="one", **options)(lambda: None)
    return app


@pytest.mark.parametrize(
    ("app", "settings", "message"),
    [
        (raftsched.App(), {}, "must have 1 to 1000 handlers"),
        (app_with(isolate=True), {}, "top level of a module"),
        (app_with(), {"concurrency": 0}, "concurrency must be"),
        (app_with(), {"concurrency": 10_001}, "concurrency must be"),
        (app_with(), {"lease": 0.5}, "lease must be"),
        (app_with(), {"queues": []}, "queues must name"),
        (app_with(), {"queues": ["a b"]}, "queue must be"),
        (app_with(), {"endpoints": "nowhere"}, "endpoints must be"),
    ],
)
def test_a_bad_setting_is_refused_at_once(app, settings, message):
    with pytest.raises(raftsched.InvalidArgument, match=message):
        Worker(app, **settings)


def test_queues_default_to_those_of_the_handlers():
    app = app_with(queue="mail")
    app.task(name="two")(lambda: None)
    assert Worker(app).queues == ["mail", "default"]
    assert Worker(app, queues="other").queues == ["other"]
