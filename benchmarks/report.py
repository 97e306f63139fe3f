"""Turns what was measured of each system into a comparison's figures."""

import statistics

from benchmarks.rig import Figures

_NO_PEERS = ("stepline", "floor", "bare")


def summary(measured: Figures) -> Figures:
    """By measure and then by system."""
    views = {
        "tasks_per_second": ("rates", lambda rates: round(statistics.median(rates), 1)),
        "tasks_per_second_range": ("rates", lambda rates: [round(min(rates)), round(max(rates))]),
        "cpu_ms_per_task": ("cpu_ms", lambda ms: round(ms, 2)),
        "peak_mb": ("peak_mb", round),
        "p50_ms": ("p50_ms", lambda ms: round(ms, 1)),
        "repeats": ("rates", len),
        "tasks_per_repeat": ("tasks", int),
        "calls": ("calls", dict),
        "versions": ("version", str),
    }
    found = {
        name: {system: view(m[key]) for system, m in measured.items() if m.get(key)}
        for name, (key, view) in views.items()
    }
    return {name: by_system for name, by_system in found.items() if by_system}


def ratios(measured: Figures) -> Figures:
    """How many times as fast as the others Stepline is, and its CPU beside the bare agent's."""
    speeds = {
        system: statistics.median(m["rates"]) if "rates" in m else 1 / m["p50_ms"]
        for system, m in measured.items()
    }
    own = speeds["stepline"]
    found: Figures = {}
    if peers := {s: round(own / speed, 2) for s, speed in speeds.items() if s not in _NO_PEERS}:
        best = max(peers, key=speeds.__getitem__)
        found |= {"best_peer": best, "to_best_peer": peers[best], "to_each_peer": peers}
    if "floor" in speeds:
        found["to_floor"] = round(own / speeds["floor"], 3)
    if bare := measured.get("bare"):
        others = {system: m for system, m in measured.items() if m is not bare}
        found["cpu_to_bare"] = {
            s: round(m["cpu_ms"] / bare["cpu_ms"], 2) for s, m in others.items()
        }
    return found
