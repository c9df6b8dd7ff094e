"""Whatever a host does, replies are cold ones and reuse is what the design promises."""

import os
import random
import sys

import pytest

from tests.conftest import TEXT_KINDS
from tests.host import Host, assistant, chat, command, system, user

BROKEN = """
from mlx_driver.backends.prefix_cache import prefix

right = prefix.common_length
prefix.common_length = lambda a, b: min(right(a, b) + 4, len(a), len(b))

from mlx_driver.cli import main
main()
"""
MOVES = ["extend", "edit", "branch", "repeat", "cancel", "prefill", "trim", "together"] * 2
MOVES += ["restart", "corrupt"]
NEAR = 12  # How far before the end of a message its checkpoint may be.


def shared(a, b):
    return next(
        (at for at, pair in enumerate(zip(a, b, strict=False)) if len(set(pair)) > 1),
        min(len(a), len(b)),
    )


class Walk:
    """A host that acts at random, and keeps its own account of what the driver has computed."""

    def __init__(self, start, cold, folder, seed, recurrent, evicts):
        self.start, self.cold, self.path = start, cold, folder / "prompt.cache"
        self.recurrent, self.evicts = recurrent, evicts
        self.rng = random.Random(seed)
        self.talks = [[system(self.words(60)), user(self.words())]]
        self.known = []  # (tokens, the positions that recurrent state can resume at)
        self.saved = None  # The same for the file, while it is intact, and its messages.
        self.host = start()

    def run(self, rounds):
        try:
            for _ in range(rounds):
                for move in self.rng.sample(MOVES, len(MOVES)):
                    getattr(self, move)(self.rng.choice(self.talks))
        finally:
            self.host.close()

    def words(self, most=14):
        return "".join(self.rng.choices("abcdefg", k=self.rng.randint(most // 2, most)))

    def ids(self, messages):
        return self.cold.ask("tokenize", messages=messages).result["token_ids"]

    def prompt(self, messages):
        text = self.cold.ask("render", messages=messages).result["formatted_prompt"]
        return self.cold.ask("tokenize", text=text).result["token_ids"]

    def promised(self, prompt, sources, most=None):
        lengths = [0]
        for tokens, checkpoints in sources:
            common = shared(tokens, prompt[:-1][:most])
            lengths += [at for at in checkpoints if at <= common] if self.recurrent else [common]
        return max(lengths)

    def ask(self, talks, fields=None, from_file=0):
        requests = [chat(messages, fields, max_tokens=4, logprobs=0) for messages in talks]
        prompts = [self.prompt(messages) for messages in talks]
        floors = [
            max(self.promised(p, [] if self.evicts else self.known), from_file) for p in prompts
        ]
        answers = self.host.together(requests)
        for messages, prompt, floor, answer in zip(talks, prompts, floors, answers, strict=True):
            cold = self.cold.chat(messages, max_tokens=4, logprobs=0)
            scores = [[entry["logprob"] for entry in each.logprobs] for each in (answer, cold)]
            assert answer.tokens == cold.tokens, "not the cold answer"
            assert scores[0] == pytest.approx(scores[1], abs=2e-3), "not the cold answer"
            assert floor <= answer.cached_tokens < len(prompt) == answer.prompt_tokens
            # The reply's last token is chosen, but never fed.
            tokens = prompt + answer.tokens[:-1]
            self.known.append((tokens, {len(prompt) - 1, len(tokens)}))
            if answer.cached_tokens == 0:
                self.known.append((prompt, {len(self.ids(messages[:1])) - NEAR}))
        return answers[0]

    def repeat(self, messages):
        return self.ask([messages])

    def extend(self, messages):
        reply = self.repeat(messages).text
        del messages[2:-2]  # Hosts drop old turns.
        messages += [assistant(reply), user(self.words())]
        self.repeat(messages)

    def edited(self, messages, at):
        text = messages[at]["content"]
        cut = self.rng.randrange(len(text))
        changed = messages[at] | {"content": text[:cut] + self.words(2) + text[cut + 1 :]}
        return [*messages[:at], changed, *messages[at + 1 :]]

    def edit(self, messages):
        messages[:] = self.edited(messages, self.rng.randrange(len(messages)))
        self.repeat(messages)

    def branch(self, messages):
        self.talks.append(
            [*messages[: self.rng.randrange(1, len(messages), 2)], user(self.words())]
        )
        self.repeat(self.talks[-1])

    def together(self, messages):
        base = self.edited(messages, 0)
        self.ask([base, self.edited(base, len(base) - 1), base, messages])

    def cancel(self, messages):
        messages[-1] = user(self.words(40))
        request = self.host.send(**chat(messages, max_tokens=3000))
        done = self.host.until(request, "progress")[-1]["done"]
        self.host.cancel(request)
        assert self.host.answer(request).finish_reason == "cancelled"
        prompt = self.prompt(messages)
        self.known.append((prompt[:done], {min(done, len(prompt) - 1)}))
        self.repeat(messages)

    def prefill(self, messages):
        ids = self.ids(messages)
        fields = {"messages": messages, "cache_path": str(self.path)}
        if self.rng.random() < 0.7:
            trim = self.rng.choice([None, self.rng.randrange(len(ids))])
            fields |= {"base_cache_path": str(self.path), "trim_to_tokens": trim}
        assert self.host.ask("cache_prefill", **fields).result["token_count"] == len(ids)
        self.saved = (ids, {len(ids)}), list(messages)
        self.known.append(self.saved[0])

    def trim(self, messages):
        messages = self.saved[1] if self.saved and self.rng.random() < 0.7 else messages
        prompt = self.prompt(messages)
        most = self.rng.choice([None, self.rng.randrange(len(prompt))])
        floor = self.promised(prompt, [self.saved[0]], most) if self.saved else 0
        self.ask([messages], {"cache_path": str(self.path), "cache_trim_tokens": most}, floor)

    def restart(self, messages):
        assert self.host.close() == 0
        self.host = self.start()
        if not any(self.path.parent.glob("managed/*")):
            self.known = []
        self.trim(messages)

    def corrupt(self, messages):
        self.prefill(messages)
        assert self.host.close() == 0
        for path in [self.path, *self.path.parent.glob("managed/**/*")]:
            if path.is_file() and (data := bytearray(path.read_bytes())):
                data[at := self.rng.randrange(len(data))] ^= 0x40
                path.write_bytes(data[: self.rng.choice([at, None, None])])
        self.host, self.known, self.saved = self.start(), [], None
        self.trim(messages)
        # Damage that nothing has read yet may cost some reuse after any later restart.
        self.restart = self.repeat


def walk(driver, model, folder, seed, *flags, recurrent=False, launch=command):
    def start():
        return Host(model, *flags, launch=launch)

    cold = driver(model, "--cache-memory", "0")
    rounds = int(os.environ.get("CACHE_ROUNDS", 1))
    Walk(start, cold, folder, seed, recurrent, "--cache-memory" in flags).run(rounds)


@pytest.mark.parametrize("tier", ["memory and disk", "evicting"])
@pytest.mark.parametrize("kind", [*TEXT_KINDS, "sliding --stock-ops", "hybrid --stock-ops"])
def test_any_history_gives_cold_answers_and_the_promised_reuse(driver, tiny, tmp_path, kind, tier):
    small = tier == "evicting"
    flags = ("--cache-memory", "200K") if small else ("--cache-dir", tmp_path / "managed")
    kind, *path = kind.split()
    recurrent = kind in ("hybrid", "mamba")
    walk(driver, tiny(kind, layers=2), tmp_path, kind + tier, *flags, *path, recurrent=recurrent)


def test_a_broken_prefix_check_is_caught(driver, tiny, tmp_path):
    def launch(*arguments):
        return [sys.executable, "-c", BROKEN, *map(str, arguments)]

    with pytest.raises(AssertionError, match="not the cold answer"):
        walk(driver, tiny("llama", layers=2), tmp_path, 0, launch=launch)
