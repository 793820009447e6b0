"""An isolated handler gets typed inputs however it was registered."""

from datetime import date

import raftsched


def pick_day() -> date:
    return date(2030, 1, 31)


def describe_inputs():
    return {name: repr(value) for name, value in raftsched.context().inputs.items()}


def test_inputs_are_typed_for_a_handler_that_was_registered_by_a_call(app):
    app.task(pick_day).options(id="day").submit()
    app.task(name="count")(lambda: 3).options(id="count").submit()
    describe = app.task(isolate=True)(describe_inputs)
    task = describe.options(depends_on=["day", "count"], max_attempts=1).submit()
    with raftsched.Worker(app):
        result = app.client.wait(task.id, timeout=60).result
    assert result == {"day": "datetime.date(2030, 1, 31)", "count": "3"}
