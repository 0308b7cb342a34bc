"""Arithmetic on usage and cost, so that what is said late adds only its increase."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import astuple

from runtrace.contract.model import Cost, Usage
from runtrace.recorder.values import count


def mended(usage: Usage) -> Usage:
    return Usage(*map(count, astuple(usage)))


def total_usage(usages: Iterable[Usage | None]) -> Usage:
    """A count that none of them has is absent."""
    totals = []
    for counts in zip(*[astuple(usage) for usage in usages if usage], strict=True):
        given = [n if type(n) is int and n >= 0 else count(n) or 0 for n in counts if n is not None]
        totals.append(count(sum(given)) if given else None)
    return Usage(*totals)


def usage_beyond(usage: Usage | None, counted: Usage | None) -> Usage | None:
    """By how much it exceeds what has been counted, or None if it does not."""
    pairs = zip(astuple(mended(usage or Usage())), astuple(mended(counted or Usage())), strict=True)
    increase = Usage(*[max((new or 0) - (old or 0), 0) or None for new, old in pairs])
    return None if increase == Usage() else increase


def total_costs(costs: Iterable[Cost | None]) -> list[Cost]:
    """One for each currency."""
    amounts = defaultdict[str | None, float](float)
    for cost in costs:
        if cost and cost.amount and 0 < cost.amount < float("inf"):
            amounts[cost.currency] += cost.amount
    return [Cost(amount, currency) for currency, amount in amounts.items()]


def cost_beyond(cost: Cost | None, counted: Iterable[Cost | None]) -> Cost | None:
    if not (cost and cost.amount):
        return None
    earlier = [each.amount or 0 for each in total_costs(counted) if each.currency == cost.currency]
    increase = cost.amount - sum(earlier)
    return Cost(increase, cost.currency) if increase > 0 else None
