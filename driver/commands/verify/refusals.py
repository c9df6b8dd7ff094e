"""Checks that bad requests are refused, and good ones kept to their budget."""

from mlx_driver.commands.verify.outcome import require, require_refusal
from mlx_driver.commands.verify.replies import Request
from mlx_driver.commands.verify.subject import Subject
from mlx_driver.utils.errors import Code

_HELLO = "Hello there."
_BUDGET = 5


def _refused(subject: Subject, what: str, request: Request, code: Code = "invalid_request") -> None:
    require_refusal(code, what, lambda: subject.driver.reply(request))
    subject.driver.reply(subject.request(_HELLO, max_tokens=1))  # The next request must work.


def _bad_values(subject: Subject, option: str, values: list[object]) -> str:
    for value in values:
        request = subject.request(_HELLO, **{"max_tokens": 1, option: value})
        _refused(subject, f"{option} {value!r}", request)
    return f"refuses {', '.join(map(repr, values))}"


def roles(subject: Subject) -> str:
    bad = ["wizard", "", "User"]
    for role in bad:
        messages = [{"role": role, "content": _HELLO}]
        request = {"method": "chat", "messages": messages, "options": {"max_tokens": 1}}
        _refused(subject, f"the role {role!r}", request)
    return f"refuses {', '.join(map(repr, bad))}"


def budgets(subject: Subject) -> str:
    done = subject.driver.reply(subject.endless(_HELLO, _BUDGET)).done
    require(
        (done.generation_tokens, done.finish_reason) == (_BUDGET, "length"),
        f"max_tokens {_BUDGET} gave {done.generation_tokens} tokens ({done.finish_reason})",
    )
    return f"stops at {_BUDGET}; {_bad_values(subject, 'max_tokens', [0, -1, 1.5, '8'])}"


def temperatures(subject: Subject) -> str:
    return _bad_values(subject, "temperature", [-0.1, 2.5, "warm"])


def overflow(subject: Subject) -> str:
    context = subject.checkpoint.context_length
    request = {"method": "generate", "prompt": [0] * context, "options": {"max_tokens": 1}}
    _refused(subject, f"a prompt of {context} tokens", request, "context_overflow")
    return f"refuses a prompt that fills the context of {context}"
