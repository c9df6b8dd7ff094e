"""Beam search: a way of choosing that forks and drops sequences."""

from mlx_driver.backends.engine.sampling import GREEDY_BELOW, best, log_softmax
from mlx_driver.backends.engine.sequence import Row, Sequence
from mlx_driver.backends.engine.task import Task


class BeamTask(Task):
    """Keeps the `num_beams` likeliest replies of each length. It draws nothing at random."""

    speculates = False  # Beams are compared at equal lengths, so each grows by one token a step.

    def prepare(self, row: Row) -> None:
        pass

    def _extend(self, rows: list[Row]) -> None:
        xp, temperature = self.sampler.xp, self.job.options.temperature or 0
        parents = [row.sequence for row in rows]
        logits = xp.stack([self._adjusted(row.sequence, row.logits[0]) for row in rows])
        logprobs = log_softmax(xp, logits / temperature if temperature >= GREEDY_BELOW else logits)
        totals = logprobs + xp.array([parent.logprob for parent in parents], xp.float32)[:, None]
        ranked = best(xp, totals.reshape(-1), self.width * (1 + max(len(self.job.eos_ids), 1)))

        children: list[tuple[Sequence, Sequence]] = []
        for rank, (index, total) in enumerate(ranked):
            which, token = divmod(index, totals.shape[1])
            child = parents[which].fork()
            logprob = total - child.logprob
            own = logprobs[which] if self.job.options.logprobs else None
            child.append(token, logprob, self._entry(token, logprob, own))
            if child.constraint and token not in self.job.eos_ids:
                child.constraint.consume(token)
                self._force(child, [])
            if not child.finish_reason:
                children.append((child, parents[which]))
            elif rank < self.width:
                self.ended.append(child)
            if len(children) == self.width:
                break
        self.ended = sorted(self.ended, key=lambda beam: -beam.score)[: self.width]
        if children and self._decided(children[0][0]):
            children = []
        self._share_states(children, parents)
        self.sequences = [child for child, _ in children]

    def _decided(self, leader: Sequence) -> bool:
        options = self.job.options
        if len(self.ended) < self.width:
            return False
        # A log-probability only falls, so the best that is still possible is at the kindest length.
        length = options.max_tokens if options.length_penalty > 0 else leader.position
        hope: float = leader.logprob / (length or 1) ** options.length_penalty
        return options.early_stopping or hope <= self.ended[options.n - 1].score

    def _share_states(self, children: list[tuple[Sequence, Sequence]], old: list[Sequence]) -> None:
        """A parent's first child inherits its state. The others rewrite a dropped beam's tail."""
        fertile = {parent for _, parent in children}
        dropped = [beam for beam in old if beam not in fertile]
        for child, parent in children:
            if parent in fertile:
                fertile.remove(parent)
                continue
            if dropped:
                donor = dropped.pop()
                shared = len(self.keys)
                while shared < len(donor.tokens) and donor.tokens[shared] == parent.tokens[shared]:
                    shared += 1
                child.state = donor.state
            else:
                child.state, shared = self._runner.new_state(), 0
            child.state.become(parent.state, shared)
