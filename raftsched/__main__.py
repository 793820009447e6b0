"""`python -m raftsched` is `raftctl`."""

from raftsched.cli import main

if __name__ == "__main__":
    main(prog_name="raftctl")
