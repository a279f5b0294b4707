"""How a batch is drawn from the buffers of several learners."""

import attrs

PIECES_PER_LEARNER = 32  # portions are multiples of a piece, as each new size of batch is compiled anew


@attrs.frozen
class Share:
    """The part of each batch that learner `index` draws, in proportion to its buffer. The default is one learner."""

    index: int = 0
    sizes: tuple[int, ...] = (1,)  # the sequences that each learner has to draw from

    @property
    def fraction(self) -> float:
        return self.sizes[self.index] / max(1, sum(self.sizes))

    def portion(self, sequences: int) -> int:
        """Returns how many of a batch's `sequences` this learner draws. Each learner draws at least one."""
        total = max(1, sum(self.sizes))
        pieces = sequences if sequences == total else min(sequences, PIECES_PER_LEARNER * len(self.sizes))
        before = round(pieces * sum(self.sizes[: self.index]) / total)
        after = round(pieces * sum(self.sizes[: self.index + 1]) / total)
        return max(1, after * sequences // pieces - before * sequences // pieces)

    def whole(self, own: int) -> int:
        """Scales a count on this learner up to an estimate for all learners."""
        return round(own / self.fraction) if self.fraction else own
