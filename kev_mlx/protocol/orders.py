"""Orders in which to show a choice question's options. Later options see earlier ones, so order moves the answer."""

from functools import lru_cache
from math import factorial
from random import Random


@lru_cache(maxsize=256)  # a request's questions share their lists, which nobody changes
def balanced_orders(options: int, count: int) -> list[list[int]]:
    """Up to `count` different orders, the given one first: evenly spaced rotations, then their mirror images."""

    def rotations(number: int) -> list[list[int]]:
        return [[*range(start, options), *range(start)] for start in (n * options // number for n in range(number))]

    mirrored = min(count - options, options) if options > 2 else 0
    return rotations(min(count, options)) + [order[::-1] for order in rotations(mirrored)]


def shuffled_orders(options: int, count: int, seed: int, *, distinct: bool = False) -> list[list[int]]:
    """The given order, then the same shuffles of it as upstream's `/permute`, which may repeat.

    `distinct` skips the repeats, and gives every order if there are no more than `count`.
    """
    random, orders = Random(seed), [list(range(options))]
    while len(orders) < (min(count, factorial(options)) if distinct else count):
        random.shuffle(order := list(range(options)))
        if not (distinct and order in orders):
            orders.append(order)
    return orders
