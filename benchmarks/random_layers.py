"""Seeded random layers of the kinds that schedules tend to handle badly."""

from collections.abc import Callable
from itertools import cycle, islice
from random import Random
from typing import Any

from benchmarks.layers import Layer

PRIMES = (5, 7, 13, 17, 31, 37, 67, 101, 131)

# Each kind lists how it differs from a 3x3 depthwise layer of an ordinary size.
KINDS: dict[str, Callable[[Random], dict[str, Any]]] = {
    "1 or 3 channels": lambda rng: {
        "groups": rng.choice((1, 3)),
        "size": (rng.randint(100, 400),) * 2,
        "pool": draw_bool(rng),
    },
    "prime channels": lambda rng: {"groups": rng.choice(PRIMES), "pool": draw_bool(rng)},
    "multiplier": lambda rng: {"groups": rng.choice((3, 8, 16, 32, 50)), "outputs": rng.randint(2, 8)},
    "group width": lambda rng: draw_groups(rng, *[rng.choice((2, 3, 6, 24, 34))] * 2),
    "uneven groups": lambda rng: draw_groups(rng, *rng.sample((2, 3, 4, 6, 8, 16, 24), 2)),
    "even filter": lambda rng: {"window": (rng.choice((2, 4, 6)),) * 2},
    "1xN filter": lambda rng: {"window": (1, rng.choice((3, 7, 11, 21)))},
    "Nx1 filter": lambda rng: {"window": (rng.choice((3, 7, 11, 21)), 1)},
    "31x31 filter": lambda rng: {"window": (31, 31), "groups": rng.choice((16, 32, 64))},
    "dilation": lambda rng: {"dilation": rng.choice((2, 3, 6, 12, 24, 36)), "size": (rng.choice((33, 65)),) * 2},
    "stride 3": lambda rng: {"stride": 3, "window": (rng.choice((3, 5)),) * 2, "pool": draw_bool(rng)},
    "strided groups": lambda rng: draw_groups(rng, *[rng.choice((4, 8, 16))] * 2) | {"stride": rng.choice((2, 3))},
    "7x7 plane": lambda rng: {
        "size": (7, 7),
        "groups": rng.choice((320, 768, 1152)),
        "window": (rng.choice((3, 5, 7)),) * 2,
    },
    "photograph": lambda rng: {"size": (2000, 3000), "groups": rng.choice((1, 3)), "pool": draw_bool(rng)},
    "large pool": lambda rng: {"window": (rng.choice((9, 13)),) * 2, "pool": True},
    "channel pool": lambda rng: {"inputs": rng.choice((2, 3, 4, 8)), "window": (1, 1), "pool": True},
    "odd dense": lambda rng: {"groups": 1, "inputs": rng.choice((3, *PRIMES)), "outputs": rng.choice(PRIMES)},
}


def draw_bool(random: Random) -> bool:
    return random.random() < 0.5


def draw_groups(random: Random, inputs: int, outputs: int) -> dict[str, Any]:
    return {"groups": random.randint(2, 256 // max(inputs, outputs)), "inputs": inputs, "outputs": outputs}


def _create_layer(
    kind: str,
    size: tuple[int, int],
    groups: int,
    inputs: int = 1,
    outputs: int = 1,
    window: tuple[int, int] = (3, 3),
    stride: int = 1,
    dilation: int = 1,
    pool: bool = False,
) -> Layer:
    family = "maxpool" if pool else "depthwise" if inputs == 1 else "grouped" if groups > 1 else "dense"
    rows, columns = ((taps - 1) * dilation for taps in window)
    padding = rows // 2, rows - rows // 2, columns // 2, columns - columns // 2
    channels = groups * inputs, groups * outputs, groups
    return Layer(kind, family, *size, *channels, *window, stride, stride, dilation, dilation, *padding)


def draw_layers(count: int, seed: int) -> list[Layer]:
    """Cycle through the kinds, so that a short run covers as many as possible."""
    random = Random(seed)
    layers = []
    for kind in islice(cycle(KINDS), count):
        defaults = {"size": (random.randint(10, 64), random.randint(10, 64)), "groups": 8 * random.randint(3, 32)}
        layers.append(_create_layer(kind, **defaults | KINDS[kind](random)))
    return layers
