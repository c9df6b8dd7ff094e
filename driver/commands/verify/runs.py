"""Checks that no shortcut changes a reply. Each also proves that its shortcut was taken."""

import tempfile
from pathlib import Path
from typing import Any

from mlx_driver.commands.verify.agreement import compare
from mlx_driver.commands.verify.outcome import Skip, require
from mlx_driver.commands.verify.replies import Driver, Reply, Request
from mlx_driver.commands.verify.subject import Subject, turns

TOKENS = 32
ALTERNATIVES = 5
_CRATES = " ".join(f"Crate {n} holds {n * 7 % 23} pears." for n in range(1, 41))
_PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a list.\n",
    "Repeat this line five times: the naïve otter counts 雪 and 🎉 all day.",
]
# These follow the crates: a shared start that is longer than a cache's span.
_QUESTIONS = ["Which crate holds the most?", "Is any crate empty?"]
_DECOY_AGREES = 3


def seeds(subject: Subject) -> str:
    def sample(seed: int) -> list[int]:
        wide = {"temperature": 1.5, "top_p": 0, "top_k": 0, "min_p": 0}
        return subject.driver.reply(subject.endless(_PROMPTS[0], 16, seed=seed, **wide)).tokens

    first = sample(7)
    require(sample(7) == first, "one seed gave two replies")
    require(any(sample(seed) != first for seed in (8, 9)), "three seeds gave one reply")
    return "a seed repeats its reply, and another seed does not"


def greedy(subject: Subject, prompt: str, **options: Any) -> Request:
    return subject.endless(prompt, TOKENS, logprobs=ALTERNATIVES, **options)


class Runs:
    """The subject's driver has no caches, so a request that it gets by itself is a cold run."""

    def __init__(self, subject: Subject, tolerance: float) -> None:
        self._subject = subject
        self._tolerance = tolerance
        self._cold: list[Reply] = []
        crates = _CRATES[: subject.checkpoint.context_length // 2]
        self.prompts = [*_PROMPTS, *(f"{crates} {question}" for question in _QUESTIONS)]
        self._requests = [greedy(subject, prompt) for prompt in self.prompts]

    @property
    def baseline(self) -> list[Reply]:
        if not self._cold:
            raise Skip("there is no cold run to compare with")
        return self._cold

    def cold(self) -> str:
        replies = [self._subject.driver.reply(request) for request in self._requests]
        for reply in replies:
            require(not (reply.done.cached_tokens or reply.done.draft_tokens), "it was not cold")
            require(reply.tokens, "a reply is empty")
        scores = {tuple(entry.logprob for entry in reply.logprobs) for reply in replies}
        require(len(scores) > 1, "the model's output does not depend on its prompt")
        self._cold = replies
        return f"{len(replies)} greedy replies of {TOKENS} tokens"

    def batched(self) -> str:
        cold, driver = self.baseline, self._subject.driver
        before = driver.result("stats")["steps"]
        replies = driver.replies(self._requests)
        steps = driver.result("stats")["steps"] - before
        alone = sum(reply.done.decode_steps for reply in replies)
        require(steps < alone, f"the requests did not share steps ({steps} for {alone} tokens)")
        return f"{compare(cold, replies, self._tolerance)}; {alone} tokens in {steps} steps"

    def speculative(self) -> str:
        cold, subject, replies = self.baseline, self._subject, []
        for prompt, known in zip(self.prompts, cold, strict=True):
            subject.driver.reply(self._decoy(prompt, known.tokens))
            replies.append(subject.driver.reply(greedy(subject, prompt, speculate=True)))
        drafted = sum(reply.done.draft_tokens for reply in replies)
        accepted = sum(reply.done.accepted_tokens for reply in replies)
        counts = f"{accepted} of {drafted} drafted tokens accepted"
        verdict = compare(cold, replies, self._tolerance)
        # A drafter takes no notice of decoys, and may be always right or always wrong.
        tested = drafted if subject.settings.drafter else 0 < accepted < drafted
        require(tested, f"drafts were not both kept and undone: {counts}")
        return f"{verdict}; {counts}"

    def _decoy(self, prompt: str, tokens: list[int]) -> Request:
        """Drafts are looked up in recent replies. This one starts as `tokens`, then goes wrong."""
        fresh = (token for token in tokens[_DECOY_AGREES:] if token not in tokens[:_DECOY_AGREES])
        request = greedy(self._subject, prompt)
        request["options"]["logit_bias"][next(fresh, tokens[0])] = -100
        return request

    def warm_from_a_file(self) -> str:
        driver, messages = self._subject.driver, turns(self.prompts[-1])
        request = {"method": "chat", "messages": messages, "options": self._requests[-1]["options"]}
        cold = self.baseline[-1] if self._subject.chats else driver.reply(request)
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "prompt.cache"))
            driver.result("cache_prefill", messages=messages, cache_path=path)
            warm = driver.reply(request | {"cache_path": path})
        require(warm.done.cache_loaded and warm.done.cached_tokens, "the file was not used")
        return self._warm_verdict([cold], [warm])

    def warm(self, driver: Driver) -> str:
        """`driver` has its caches. The last prompt finds only what it shares with another."""
        cold, primed = self.baseline, self._requests[:-1]
        for request in primed:
            driver.reply(request | {"options": request["options"] | {"max_tokens": 4}})
        replies = [driver.reply(request) for request in self._requests]
        reused = all(reply.done.cached_tokens for reply in replies[: len(primed)])
        require(reused, "a repeated prompt was computed again")
        return self._warm_verdict(cold, replies)

    def _warm_verdict(self, cold: list[Reply], warm: list[Reply]) -> str:
        cached = sum(reply.done.cached_tokens for reply in warm)
        total = sum(reply.done.prompt_tokens for reply in warm)
        return f"{compare(cold, warm, self._tolerance)}; {cached} of {total} prompt tokens reused"
