"""Beam search: a way of choosing that forks and drops sequences."""

from dataclasses import replace
from functools import cached_property

from mlx_driver.backends.engine.job import Sampling
from mlx_driver.backends.engine.sampling import GREEDY_BELOW, Drawn, best, log_softmax
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.task import Task


class BeamTask(Task):
    """Keeps the likeliest replies of each length. It draws nothing at random."""

    speculates = False  # Beams are compared at equal lengths, so each grows by one token a step.

    @cached_property
    def _sampling(self) -> Sampling:
        return replace(self.generation.sampling, temperature=0)

    def _samples(self, sequence: Sequence) -> range:
        return range(1)

    def _extend(self, rows: list[Row], drawn: Drawn) -> None:
        xp, generation = self._xp, self.generation
        parents, temperature = [row.sequence for row in rows], generation.sampling.temperature
        for row in rows:
            drawn.token(row.draws[0])  # It raises where the scores are not finite.
        logits = drawn.logits[xp.array([row.draws[0] for row in rows])]
        logprobs = log_softmax(xp, logits / temperature if temperature >= GREEDY_BELOW else logits)
        totals = logprobs + xp.array([parent.logprob for parent in parents], xp.float32)[:, None]
        ranked = best(xp, totals.reshape(-1), self.fanout * (1 + max(len(generation.eos_ids), 1)))

        children: list[Sequence] = []
        for rank, (index, total) in enumerate(ranked):
            which, token = divmod(index, totals.shape[1])
            child = parents[which].fork()
            logprob = total - child.logprob
            own = logprobs[which] if generation.logprobs else None
            child.append(token, logprob, self._entry(token, logprob, own))
            if child.constraint and token not in generation.eos_ids:
                child.constraint.consume(token)
                self._force(child, [])
            if not child.finish_reason:
                children.append(child)
            elif rank < self.fanout:
                child.release()
                self.ended.append(child)
            if len(children) == self.fanout:
                break
        self.ended = sorted(self.ended, key=lambda beam: -beam.score)[: self.fanout]
        self.sequences = [] if children and self._decided(children[0]) else children
        inherited = set()  # A parent's first child goes on in its state, and the others fork it.
        for child in self.sequences:
            if child.state in inherited:
                child.state = child.state.fork()
            inherited.add(child.state)

    def _decided(self, leader: Sequence) -> bool:
        generation = self.generation
        if len(self.ended) < self.fanout:
            return False
        # A log-probability only falls, so the best that is still possible is at the kindest length.
        length = self.max_tokens if generation.length_penalty > 0 else leader.position
        hope: float = leader.logprob / (length or 1) ** generation.length_penalty
        return generation.early_stopping or hope <= self.ended[generation.candidates - 1].score
