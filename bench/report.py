"""Alternating two contestants, and printing how they compare."""

from statistics import median


def heading(title, peer, ours="Headrace"):
    print(f"\n{title:<46}{ours:>12}{peer:>12}{'ratio':>7}  {'spread':<13}floor")


def compare(work, ours, theirs, floor, rounds):
    """Each contestant returns a rate. The ratio is the median of the rounds' own ratios."""
    pairs = []
    for number in range(rounds):
        order = (theirs, ours) if number % 2 else (ours, theirs)
        rates = {contestant: contestant() for contestant in order}
        pairs.append((rates[ours], rates[theirs]))
    ratios = [our / their for our, their in pairs]
    our, their = map(median, zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    print(
        f"{work:<46}{our:>10,.0f}/s{their:>10,.0f}/s{median(ratios):>7.2f}  {spread:<13}"
        + (f"{floor} {verdict(median(ratios) >= floor)}" if floor else "none"),
        flush=True,
    )


def verdict(held):
    return "ok" if held else "MISSED"
