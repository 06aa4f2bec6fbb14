"""Orders in which to show a choice question's options. Later options see earlier ones, so order moves the answer."""

from random import Random


def balanced_orders(options: int, count: int) -> list[list[int]]:
    """Up to `count` different orders, the given one first: evenly spaced rotations, then their mirror images."""

    def rotations(number: int) -> list[list[int]]:
        return [[(turn * options // number + index) % options for index in range(options)] for turn in range(number)]

    mirrored = min(count - options, options) if options > 2 else 0
    return rotations(min(count, options)) + [order[::-1] for order in rotations(mirrored)]


def shuffled_orders(options: int, count: int, seed: int) -> list[list[int]]:
    """The given order, then shuffles of it that may repeat: the same ones as upstream's `/permute`."""
    random = Random(seed)
    orders = [list(range(options)) for _ in range(count)]
    for order in orders[1:]:
        random.shuffle(order)
    return orders
