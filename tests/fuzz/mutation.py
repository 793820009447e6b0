"""Makes new inputs for a parser by damaging and splicing valid ones."""

import re

# Pieces that parsers often mishandle, in text and in MessagePack.
AWKWARD = [
    *(text.encode() for text in ["", " ", "\t", "\r\n", "\0", "\x1c", "\x85", "\u2028", "\ufeff"]),
    *(text.encode() for text in ["ß", "\u0131", "²", "٣", "\U0010ffff", "\\", "\\ud800", '"', "%"]),
    *b"0 1 -1 7 29 31 60 366 1969 2199 8999 9999 0.0000001 1e99 1e999 nan null [] {}".split(),
    *(str(2**bits).encode() for bits in (31, 32, 63, 64)),
    *(piece * count for piece in (b"9", b"0", b"[", b"\x91") for count in (400, 5000)),
    *(b"\xff", b"\xc0", b"\xcf" + b"\xff" * 8, b"\xd3\x80" + bytes(7), b"\xc7\x0c\xff" + b"~" * 12),
    *(kind + b"\xff" * 4 for kind in (b"\xc6", b"\xdb", b"\xdd", b"\xdf")),
]
_TOKEN = re.compile(rb"[0-9]+|[A-Za-z_]+|.", re.DOTALL)


def mutated(data, examples, random):
    tokens = _TOKEN.findall(data) or [b""]
    for _ in range(random.choice([1, 1, 2, 4])):
        place, other = random.randrange(len(tokens)), _TOKEN.findall(random.choice(examples))
        start = random.randrange(len(other))
        match random.randrange(7):
            case 0:
                tokens[place] = random.choice(AWKWARD)
            case 1:
                tokens.insert(place, random.choice(AWKWARD))
            case 2:
                tokens[place] = random.randbytes(1)
            case 3:
                tokens[place] = other[start]
            case 4:
                tokens[place:place] = other[start : start + random.randrange(1, 12)]
            case 5:
                tokens[place : place + random.choice([1, 2, 4, len(tokens)])] = [b""]
            case _:  # Another number in place of one most often leaves the input valid.
                numbers = [index for index, token in enumerate(tokens) if token.isdigit()]
                number = random.randrange(random.choice([8, 32, 400, 10_000]))
                tokens[random.choice(numbers or [place])] = b"%d" % number
    return b"".join(tokens)
