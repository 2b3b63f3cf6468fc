"""The order of one device's work. It depends on the seed alone, so like devices can be compared round by round."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from lightning_llmft.screen import identities, work
from lightning_llmft.screen.findings import Finding
from lightning_llmft.screen.formats import Format
from lightning_llmft.screen.identities import Claim
from lightning_llmft.screen.repeats import Repeats

# In each format, without --minutes. It misses a device that errs in 1 of 1,000 of them once in 3,000 times.
USUAL_EXECUTIONS = 8000

Piece = Callable[[work.Inputs], Sequence[Claim] | None]
_PIECES: tuple[Piece, ...] = (
    work.feed_forward,
    work.attention,
    work.experts,
    work.bare_attention,
    identities.exact_product,
    identities.exact_sums,
    identities.attention_sums,
    identities.norm_sums,
)
_PRODUCT_PIECES: tuple[Piece, ...] = (identities.exact_product, work.linear, work.linear, work.linear)


class Round(NamedTuple):
    """One piece of work in one format."""

    format: str
    piece: str
    executions: dict[str, int]
    identities: int
    digest: int | None
    proof: Finding | None
    doubt: Finding | None


def rounds(
    device: torch.device,
    formats: Sequence[Format],
    seed: int,
    executions: float = USUAL_EXECUTIONS,
    *,
    takes_digests: bool = False,
) -> Iterator[Round]:
    """Until each format has had that many executions, or a proof. The format that has had the fewest goes next."""
    sizes, done = work.sizes_for(device), dict.fromkeys(formats, 0)
    pieces = {one: itertools.cycle(_PRODUCT_PIECES if one.is_for_products else _PIECES) for one in formats}
    for number in itertools.count():
        format = min(done, key=done.__getitem__)
        if done[format] >= executions:
            return
        # A CPU's generator takes only 32 bits of a seed.
        inputs = work.Inputs(device, format, sizes, seed * 1_000_003 + number)
        result = _run(next(pieces[format]), inputs, takes_digests)
        yield result
        if result.proof:
            return
        done[format] += sum(result.executions.values())


def _run(piece: Piece, inputs: work.Inputs, takes_digest: bool) -> Round:
    format, broken = inputs.format, None
    claims: Sequence[Claim] = ()
    repeats = Repeats(inputs.device, format, takes_digest=takes_digest)
    with format.in_use(), repeats.checking():
        claims = piece(inputs) or ()
        broken = identities.first_broken(claims, format)  # its own arithmetic may err too
    digest = None if repeats.proof else repeats.digest()
    name = piece.__name__.replace("_", " ")
    return Round(
        format.name, name, dict(repeats.executions), len(claims), digest, repeats.proof or broken, repeats.doubt
    )
