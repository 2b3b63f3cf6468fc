"""A reward function that keeps a bill, as a paid judge would."""

from pathlib import Path


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    with Path("bill.txt").open("a") as bill:
        bill.write(f"{completion_ids}\n")
    return [float(sum(token % 2 for token in tokens)) for tokens in completion_ids]
