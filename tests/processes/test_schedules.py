import threading

import pytest

import raftsched
from raftsched.ids import new_id


def test_a_worker_puts_the_schedules_of_its_app_and_serves_them(endpoints):
    app, ticks = raftsched.App(endpoints, tenant=new_id()), threading.Semaphore(0)

    @app.schedule(every=0.1, max_runs=2)
    @app.task
    def beat():
        ticks.release()

    with raftsched.Worker(app):
        assert ticks.acquire(timeout=30) and ticks.acquire(timeout=30)
    assert app.client.get_schedule("beat").state is raftsched.ScheduleState.FINISHED


def test_a_worker_whose_schedule_is_refused_does_not_start(endpoints):
    app = raftsched.App(endpoints, tenant=new_id())
    app.schedule(cron="0 0 31 4 *")(app.task(name="never")(lambda: None))
    with pytest.raises(raftsched.InvalidArgument, match="schedule 'never'"):
        raftsched.Worker(app).run()


def test_an_old_worker_that_restarts_leaves_the_new_schedule(endpoints):
    tenant = new_id()

    def release(cron):
        app = raftsched.App(endpoints, tenant=tenant)
        app.schedule(cron=cron)(app.task(name="report")(lambda: None))
        return app

    old, new = release("0 1 * * *"), release("0 2 * * *")
    with raftsched.Worker(old), raftsched.Worker(new), raftsched.Worker(old):
        assert new.client.get_schedule("report").definition.options["cron"] == "0 2 * * *"
