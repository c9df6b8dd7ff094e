"""A thinking model's tool loop. Only the user's side is scripted: the history has real replies.

Peers write different replies, so their rates compare and their total times do not.
"""

from benchmarks.peers.base import Answer, Ask, Peer
from benchmarks.results import Readings, reading
from benchmarks.texts import Call, Ruler, Texts, message

_RESULT = "Result: "
# Left to choose, the model thinks on one peer and not on another. So its answers begin with this,
# but not its calls, which it would then no longer make.
_THINK = "<think>\nOkay, let me think."


def run(peer: Peer, texts: Texts, _: Ruler, *, turns: int, tokens: int) -> Readings:
    # The first paragraph of the rules describes calls for a model that has no syntax of its own.
    history = [message("system", texts.rules.partition("\n\n")[2])]
    tools = [{"type": "function", "function": tool} for tool in texts.functions]
    answers: list[Answer] = []
    for turn in texts.turns[:turns]:
        user = turn.user
        if user.startswith(_RESULT) and (calls := history[-1].get("tool_calls")):
            result, _newline, user = user.removeprefix(_RESULT).partition("\n")
            history += [message("tool", result) | {"tool_call_id": call["id"]} for call in calls]
        history.append(message("user", user))
        primer = "" if isinstance(turn, Call) else _THINK
        answers.append(answer := peer.one(Ask(history, tokens, primer=primer, tools=tools)))
        history.append(answer.message or message("assistant", answer.text))
    first, *later = answers
    generated, waited = sum(x.generated for x in answers), sum(x.first for x in answers)
    seconds = sum(x.last for x in answers)
    return {
        "decode": reading(generated / (seconds - waited), "tok/s", *answers),
        "first token, first turn": reading(first.first, "s", first),
        "first token, later turns": reading(sum(x.first for x in later) / len(later), "s", *later),
    }
