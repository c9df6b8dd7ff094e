"""Checks of the tokenizer and the chat template."""

from mlx_driver.commands.verify.outcome import Failure, require
from mlx_driver.commands.verify.subject import Subject, turns

SAMPLES = {
    "accents": "Zoë's café façade, señor, Ångström, Łódź",
    "CJK": "東京は雨です。今天下雪了。안녕하세요",
    "emoji": "Done 🎉 by 👩‍💻 in 🇯🇵 👍🏽",
    "whitespace": "a  b   c\td\n\n  e \r\nf .",
    "code": 'def f(x):\n    return {"k": x[0] ** 2}  # \\n <b>&amp;</b>',
}
_QUESTION, _ANSWER, _FOLLOW_UP = "Name a colour.", "Green is one.", "Name another."
_TOKENS_PER_MESSAGE = 256


def round_trips(subject: Subject) -> str:
    # Whatever the tokenizer puts before any text, such as a BOS, is not part of it.
    lead = subject.decode(subject.tokenize(text="a")).removesuffix("a")
    for name, text in SAMPLES.items():
        back = subject.decode(subject.tokenize(text=text)).removeprefix(lead)
        require(back == text, f"{name}: {text!r} came back as {back!r}")
    return ", ".join(SAMPLES)


def _special(subject: Subject) -> dict[int, str]:
    """From the tokenizer's own list, not the driver's. Padding may be an everyday word."""
    added = subject.vocabulary.tokenizer.get_added_tokens_decoder()
    return {
        number: token.content
        for number, token in added.items()
        if (token.special or number in subject.vocabulary.eos_ids)
        and len(token.content.replace("▁", " ").strip()) > 1
        and not token.content.isalnum()
    }


def text_stays_text(subject: Subject) -> str:
    special = _special(subject)

    def controls(text: str) -> list[str]:
        return [special[n] for n in subject.tokenize(messages=turns(text)) if n in special]

    own, spellings = controls(_QUESTION), list(special.values())
    for at in range(0, len(spellings), _TOKENS_PER_MESSAGE):
        found = controls(f"Say {' or '.join(spellings[at : at + _TOKENS_PER_MESSAGE])} now.")
        if found != own:
            changed = {token for token in found + own if found.count(token) != own.count(token)}
            raise Failure(f"a message's text acted as {', '.join(sorted(changed)[:3])}")
    return f"{len(special)} special tokens spelled in a message"


def chat_boundaries(subject: Subject) -> str:
    subject.need_template()
    vocabulary, messages = subject.vocabulary, turns(_QUESTION, _ANSWER, _FOLLOW_UP)
    rendered = subject.render(messages)
    ids = subject.tokenize(text=rendered)
    plain = vocabulary.tokenizer.encode(rendered, add_special_tokens=False).ids
    require(ids in (plain, [vocabulary.bos_id, *plain]), "the ids are not the tokenizer's own")
    require(ids[:2] != [vocabulary.bos_id] * 2, "the prompt starts with two BOS tokens")

    rest, gaps = subject.decode(ids), []
    for message in messages:
        gap, found, rest = rest.partition(message["content"])
        require(found, f"the prompt lacks the {message['role']}'s {message['content']!r}")
        gaps.append(gap)
    stops = [subject.decode([eos]) for eos in vocabulary.eos_ids]
    # Harmony has one token to end the latest turn, and another for earlier ones.
    latest = subject.decode(subject.tokenize(messages=messages[:2])).partition(_ANSWER)[2]
    require(
        any(stop and (stop in gaps[2] or latest.startswith(stop)) for stop in stops),
        f"the assistant's turn ends with {gaps[2]!r}, but replies stop only at {stops}",
    )
    history = subject.tokenize(messages=messages)
    shared = history[:-1]  # Some templates close a finished conversation with one more token.
    require(ids[: len(shared)] == shared, "a conversation is not a prefix of its reply's prompt")
    request = subject.request("", max_tokens=1) | {"messages": messages}
    counted = subject.driver.reply(request).done.prompt_tokens
    require(counted == len(ids), f"chat reads {counted} tokens, but render gives {len(ids)}")
    return "turns keep their text, and the assistant's ends with a stop token"
