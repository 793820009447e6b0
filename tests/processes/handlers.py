import os
import time

import raftsched
from examples.journal import app, record


@app.task
def hang_the_first_time(journal):
    record(journal)
    if raftsched.context().attempt == 1:
        time.sleep(120)


@app.task
def poison():
    os._exit(1)


@app.task
def healthy():
    time.sleep(0.02)  # long enough to be running when the poison is
