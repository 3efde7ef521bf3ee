"""Alternating contestants, and printing how they compare."""

from statistics import median
from typing import NamedTuple


class Target(NamedTuple):
    """For our figure divided by the peer's."""

    floor: float | None = None
    goal: float | None = None
    lower_is_better: bool = False

    def judge(self, ratio):
        def holds(bound):
            return ratio <= bound if self.lower_is_better else ratio >= bound

        named = [
            (name, bound) for name, bound in (("floor", self.floor), ("goal", self.goal)) if bound
        ]
        return ", ".join(f"{name} {bound} {verdict(holds(bound))}" for name, bound in named)


class Row(NamedTuple):
    work: str
    peer: str
    ours: float
    theirs: float
    ratios: list[float]  # Of each round.
    target: Target


rows: list[Row] = []  # All that this run has printed.


def heading(title, peer="peer", ours="Headrace"):
    print(f"\n{title:<50}{ours:>13}{peer:>13}{'ratio':>7}  {'spread':<12}")


def alternate(contestants, rounds):
    """Each contestant's results, by its name. Who goes first changes with each round."""
    names = list(contestants)
    results = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(contestants[name]())
    return results


def show(work, ours, peers, target=Target(), unit="/s"):  # noqa: B008  (it is immutable)
    """Beside the best of the peers. The ratio is the median of the rounds' own ratios."""
    peer = (min if target.lower_is_better else max)(peers, key=lambda name: median(peers[name]))
    ratios = [our / their for our, their in zip(ours, peers[peer], strict=True)]
    rows.append(row := Row(work, peer, median(ours), median(peers[peer]), ratios, target))
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    figures = f"{_spell(row.ours, unit):>13}{_spell(row.theirs, unit):>13}"
    print(f"{work:<50}{figures}{median(ratios):>7.2f}  {spread:<12}{target.judge(median(ratios))}")
    if len(peers) > 1:
        print(
            "  " + ", ".join(f"{name} {_spell(median(each), unit)}" for name, each in peers.items())
        )


def compare(work, ours, theirs, target, rounds, peer="peer"):
    """Each of the two returns a rate."""
    results = alternate({"ours": ours, peer: theirs}, rounds)
    show(work, results.pop("ours"), results, target)


def verdict(held):
    return "ok" if held else "MISSED"


def _spell(figure, unit):
    return f"{figure:,.{0 if figure >= 100 else 2}f}{unit}"
