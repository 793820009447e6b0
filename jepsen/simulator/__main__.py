"""`python -m jepsen.simulator`."""

from jepsen.simulator.command import main

if __name__ == "__main__":
    main()
