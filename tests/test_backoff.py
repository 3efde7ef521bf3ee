"""The pauses between tries, which the client and the server share."""

from headrace.backoff import Backoff


def test_pauses_double_from_the_first_and_stay_at_the_longest():
    backoff, pauses = Backoff(first_seconds=2, longest_seconds=30), [0]
    for _ in range(6):
        pauses.append(backoff.after(pauses[-1]))
    assert pauses[1:] == [2, 4, 8, 16, 30, 30]
