"""Which of a test's cases only repeat what the others show, and so are left to the soak."""

import collections

import devices

_PLACE = ("size", "transport")


def of(items):
    """Those that are marked, and those that ``_crossed`` finds."""
    found, by_test = set(), collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("soak"):
            found.add(item)
        # How a fault shows depends on the transport, so the tests of faults keep all their cases.
        elif _is_on_cpu_ranks(item) and item.path.parent.name != "comm":
            by_test[item.function].append(item)
    return found.union(*map(_crossed, by_test.values()))


def _is_on_cpu_ranks(item):
    is_on_ranks = hasattr(item.function, "on_rank")
    return is_on_ranks and item.callspec.params["transport"] not in devices.KINDS


def _crossed(cases):
    """A test runs all of its own parameters in one place, and shares them out over the others.

    A place is a number of ranks and a transport. That one has the most ranks up to three.
    """
    place_of = {case: tuple(case.callspec.params[name] for name in _PLACE) for case in cases}
    places = list(dict.fromkeys(place_of.values()))
    main = max(places, key=lambda place: place[0] * (place[0] <= 3))
    others = [place for place in places if place != main]
    for number, place in enumerate(others):
        here = [case for case in cases if place_of[case] == place]
        turns = min(max(len(others), 2), len(here))
        yield from (case for own, case in enumerate(here) if (own - number) % turns)
