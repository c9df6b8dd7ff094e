"""Checks that `score` and `prompt_logprobs` agree with what generation computes."""

from mlx_driver.commands.verify.outcome import require
from mlx_driver.commands.verify.subject import Subject

ROUNDING = 0.02  # Nats. Some GPUs multiply float32 with 10 bits.
_TOKENS = 8


def scores(subject: Subject, tolerance: float) -> str:
    margin, prompt = max(tolerance, ROUNDING), subject.tokenize(text="The three colours are")
    options = subject.endless("", _TOKENS)["options"]
    reply = subject.driver.reply({"method": "generate", "prompt": prompt, "options": options})
    # The stop tokens were barred, which shifts all the others alike.
    *start, _ = reply.tokens
    first, second = reply.logprobs[-1].top
    continuations = [[*start, first.id], [*start, second.id]]
    found = subject.driver.result("score", prompt=prompt, continuations=continuations)["scores"]
    gap, expected = found[0]["logprob"] - found[1]["logprob"], first.logprob - second.logprob
    require(abs(gap - expected) <= margin, f"two tokens are {gap:.3g} apart, not {expected:.3g}")

    whole = subject.driver.model.complete(
        prompt + continuations[0], max_tokens=1, prompt_logprobs=0
    )
    total = sum(x.logprob for x in (whole.prompt_logprobs or [])[len(prompt) :] if x)
    require(
        abs(total - found[0]["logprob"]) <= 2 * margin,
        f"prompt_logprobs add up to {total:.3g}, and score gives {found[0]['logprob']:.3g}",
    )
    return "score and prompt_logprobs agree with generation"
