"""The entry point of `python -m jepsen.simulator`; see `command.py`."""

from jepsen.simulator.command import main

if __name__ == "__main__":
    main()
