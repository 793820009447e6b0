"""Holds processes to a share of a core each: `python -m benchmarks.trials.throttle SHARE PID...`.

A process that has used its allowance is stopped until it has earned more. A line on stdin, or the
end of stdin, lets them all run again.
"""

import select
import sys
import time

import psutil

STEP_S = 0.01
MOST_SAVED_S = 0.02  # An idle process cannot save up for a burst.


def throttle(share: float, processes: list[psutil.Process]) -> None:
    def used_s(process: psutil.Process) -> float:
        times = process.cpu_times()
        return times.user + times.system

    allowed_s, at_s = {each: used_s(each) for each in processes}, time.monotonic()
    stopped: set[psutil.Process] = set()
    try:
        print(flush=True)
        while not select.select([sys.stdin], [], [], STEP_S)[0]:
            before_s, at_s = at_s, time.monotonic()
            for process in processes:
                now_s, earned_s = used_s(process), share * (at_s - before_s)
                allowed_s[process] = min(allowed_s[process] + earned_s, now_s + MOST_SAVED_S)
                if now_s > allowed_s[process] and process not in stopped:
                    stopped.add(process)
                    process.suspend()
                elif now_s <= allowed_s[process] and process in stopped:
                    stopped.remove(process)
                    process.resume()
    finally:
        for process in processes:
            process.resume()
    print(flush=True)


if __name__ == "__main__":
    throttle(float(sys.argv[1]), [psutil.Process(int(pid)) for pid in sys.argv[2:]])
