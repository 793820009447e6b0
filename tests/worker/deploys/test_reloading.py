from tests.worker.processes import raftctl, worker_process
from tests.worker.scripted import until

SOURCE = """
import raftsched
app = raftsched.App()

@app.task
def version():
    return {}
"""


def test_a_worker_follows_its_code_and_outlasts_a_broken_edit(app, tmp_path, tmp_path_factory):
    source, log = tmp_path / "tasks.py", tmp_path_factory.mktemp("log") / "stderr"
    source.write_text(SOURCE.format("'first'"))

    def version():
        return app.client.wait(app.client.submit("version").id, timeout=30).result

    with (
        log.open("w") as stderr,
        worker_process(
            app.settings, "--reload", app=("tasks:app",), cwd=tmp_path, stderr=stderr
        ) as process,
    ):
        assert version() == "first"
        source.write_text(SOURCE.format("("))
        until(lambda: "starts again on a change" in log.read_text())
        assert "SyntaxError" in log.read_text()
        source.write_text(SOURCE.format("'the second'"))
        assert version() == "the second"
        process.terminate()
        assert process.wait(30) == 0


def test_reload_does_not_combine_with_processes():
    done = raftctl("worker", "run", "tasks:app", "--reload", "--processes", "2")
    assert done.returncode == 2 and "leave out --processes" in done.stderr
