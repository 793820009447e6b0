"""Fuzzes one parser with atheris, which keeps the inputs that reach new code.

Usage: python -m tests.fuzz.guided TARGET [libFuzzer's flags, or a file that it saved]
"""

import sys
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["raftsched"]):
    from tests.fuzz.mutation import mutated
    from tests.fuzz.targets import TARGETS


def main(name="", *flags):
    if name not in TARGETS:
        sys.exit(f"Give one of {', '.join(TARGETS)}.")
    target = TARGETS[name]
    examples = target.examples()

    def mutate(data, most, seed):
        if (random := Random(seed)).random() < 0.3:
            return atheris.Mutate(data, most)
        return mutated(data, examples, random)[:most]

    with TemporaryDirectory() as corpus:
        for number, example in enumerate(examples):
            Path(corpus, str(number)).write_bytes(example)
        inputs = [corpus] if all(flag.startswith("-") for flag in flags) else []
        defaults = "-timeout=5", "-max_len=12000", "-rss_limit_mb=1024"
        atheris.Setup([name, *defaults, *flags, *inputs], target.accepts, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
