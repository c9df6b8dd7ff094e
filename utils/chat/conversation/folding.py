"""Folds what a template has no place for into the nearest turn that it does take.

Each fold applies only where the template lacks the ability in question, and looks at no turn but
its neighbours. So a conversation that grows keeps the tokens of its earlier turns.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count

import xxhash

from mlx_driver.utils.chat.conversation.abilities import Abilities, Ability
from mlx_driver.utils.chat.conversation.entries import (
    IMAGE,
    RESULT_ROLES,
    SYSTEM_ROLES,
    Entry,
    EntryCall,
)
from mlx_driver.utils.chat.conversation.rendering import Renderer
from mlx_driver.utils.chat.traits import named_id

# An entry, and the results that follow it.
Step = tuple[Entry, list[Entry]]


def versions(
    entries: list[Entry], renderer: Renderer, abilities: Abilities
) -> Iterator[list[Entry]]:
    """The conversation in ever plainer forms, down to users and assistants that take turns."""
    steps = [_in_order(step, abilities) for step in _steps(entries)]
    ordered = [entry for first, results in steps for entry in (first, *results)]
    form = renderer.traits.calls if any(entry.calls for entry in entries) else None
    # A template that renders these without complaint may still lose their words or their names.
    loses_words = renderer.may_omit_words and any(
        not abilities.has(Ability.REASONING_WITH_WORDS if e.reasoning else Ability.WORDS_WITH_CALL)
        for e in entries
        if e.calls and e.speaks
    )
    if not (loses_words or (form and form.named_by_id)):
        yield ordered
    for has in (abilities.has, lambda a: a is Ability.SYSTEM and abilities.has(a), lambda _: False):
        yield _Folder(renderer, has).fold(steps)


def _steps(entries: list[Entry]) -> list[Step]:
    steps: list[Step] = []
    for entry in entries:
        if entry.role in RESULT_ROLES and steps and steps[-1][0].calls:
            steps[-1][1].append(entry)
        else:
            steps.append((entry, []))
    return steps


def _in_order(step: Step, abilities: Abilities) -> Step:
    """Parallel calls finish in any order, and many templates show no id beside a result."""
    entry, results = step
    places = {call.id: place for place, call in enumerate(entry.calls)}
    if not all(result.call_id in places for result in results):
        return step
    ordered = sorted(results, key=lambda result: places[result.call_id])
    return step if ordered == results or abilities.reads_ids() else (entry, ordered)


class _Folder:
    def __init__(self, renderer: Renderer, has: Callable[[Ability], bool]) -> None:
        self._renderer = renderer
        self._has = has
        self._numbers = count()

    def fold(self, steps: list[Step]) -> list[Entry]:
        entries: list[Entry] = []
        for place, (entry, results) in enumerate(steps):
            if entry.calls:
                after_words = entries and entries[-1].role == "assistant" and not entries[-1].calls
                if after_words and not self._has(Ability.WORDS_BEFORE_CALL):
                    entry = entries.pop().followed_by(entry)
                step = list(self._calls(entry, results, last=place == len(steps) - 1))
            elif entry.role in RESULT_ROLES:
                step = [self._result(entry, self._has(Ability.UNASKED_RESULT))]
            else:
                step = [entry]
            for each in self._images_apart(step):
                self._append(entries, each)
        return self._place_system(entries)

    def _calls(self, entry: Entry, results: list[Entry], *, last: bool) -> Iterator[Entry]:
        has = self._has
        entry, results = self._labelled(entry, results)
        words_fit = not entry.speaks or has(Ability.WORDS_WITH_CALL)
        native = has(Ability.CALLS) and (bool(results) or last or has(Ability.UNANSWERED_CALL))
        together = len(entry.calls) == 1 or has(
            Ability.PARALLEL_RESULTS if has(Ability.RESULTS) else Ability.PARALLEL_CALLS
        )
        if not (
            native
            and (words_fit or has(Ability.WORDS_BEFORE_CALL) or results)
            and (together or len(results) == len(entry.calls))
        ):
            yield self._renderer.calls_as_text(entry)
            yield from (self._result(result, False) for result in results)
            return
        if not words_fit and has(Ability.WORDS_BEFORE_CALL):
            yield replace(entry, calls=())
            entry = replace(entry, parts=(), reasoning=None)
        elif not words_fit:
            said = Entry("assistant", entry.parts).framed("(You said with this call: ", ")")
            first = replace(results[0], parts=said.followed_by(results[0]).parts)
            entry, results = replace(entry, parts=()), [first, *results[1:]]
        elif entry.speaks and entry.reasoning and not has(Ability.REASONING_WITH_WORDS):
            entry = replace(entry, parts=(), reasoning=f"{entry.reasoning}\n\n{entry.text}")
        results = [self._result(result, True) for result in results]
        if together:
            yield from (entry, *results)
            return
        for call, result in zip(entry.calls, results, strict=True):
            yield from (replace(entry, calls=(call,)), result)
            entry = Entry("assistant", index=entry.index)

    def _labelled(self, entry: Entry, results: list[Entry]) -> Step:
        """Give calls and results the ids and the names that the template insists on."""
        calls = [call._replace(id=self._id(call)) for call in entry.calls]
        places = {call.id: place for place, call in enumerate(entry.calls) if call.id}
        labelled = []
        for place, result in enumerate(results):
            place = places.get(result.call_id or "", min(place, len(calls) - 1))
            renamed = calls[place].id != entry.calls[place].id
            if renamed or not (result.call_id or self._has(Ability.NO_IDS)):
                result = replace(result, call_id=calls[place].id)
            if not (result.name or self._has(Ability.UNNAMED_RESULT)):
                result = replace(result, name=calls[place].name)
            labelled.append(result)
        return replace(entry, calls=tuple(calls)), labelled

    def _id(self, call: EntryCall) -> str | None:
        number, form = next(self._numbers), self._renderer.traits.calls
        if form and form.named_by_id:
            return named_id(call.name, number)
        if len(call.id or "") == 9 or self._has(Ability.ANY_IDS if call.id else Ability.NO_IDS):
            return call.id
        return xxhash.xxh3_64_hexdigest((call.id or str(number)).encode())[:9]

    def _result(self, result: Entry, has_place: bool) -> Entry:
        if not (has_place and self._has(Ability.RESULTS)):
            result = result.framed("<tool_response>\n", "\n</tool_response>")
            return Entry("user", result.parts, index=result.index)
        return result if self._has(Ability.FUNCTION_ROLE) else replace(result, role="tool")

    def _images_apart(self, step: list[Entry]) -> Iterator[Entry]:
        """Images that their own role cannot hold follow in a user's turn, in their order."""
        moved: list[Entry] = []
        keeps = self._renderer.traits.keeps_parts
        for entry in step:
            if IMAGE in entry.parts and entry.role != "user" and not keeps(entry.role, image=True):
                moved.append(Entry("user", (IMAGE,) * entry.parts.count(IMAGE), index=entry.index))
                entry = replace(entry, parts=(entry.text,))
            yield entry
        yield from moved

    def _append(self, entries: list[Entry], entry: Entry) -> None:
        has = self._has
        previous = entries[-1].role if entries else None
        opening = all(each.role in SYSTEM_ROLES for each in reversed(entries))
        joins = False
        if entry.role in SYSTEM_ROLES and opening:
            joins = bool(entries) and not has(Ability.SECOND_SYSTEM)
        elif entry.role in SYSTEM_ROLES and not has(Ability.LATE_SYSTEM):
            entry = replace(entry, role="user")
        if entry.role == "user" and previous in RESULT_ROLES and not has(Ability.USER_AFTER_RESULT):
            if has(Ability.EMPTY_AFTER_RESULT) or IMAGE in entry.parts:
                # Without an answer of some kind, these templates take no further question.
                words = "" if has(Ability.EMPTY_AFTER_RESULT) else "..."
                entries.append(Entry("assistant", (words,), index=entry.index))
            else:
                joins = True
        elif entry.role == "user":
            joins = previous == "user" and not has(Ability.USER_TWICE)
        elif entry.role == "assistant":
            if not (entry.speaks or entry.calls or has(Ability.EMPTY_ASSISTANT)):
                return
            if opening and not has(Ability.ASSISTANT_FIRST):
                entries.append(Entry("user", index=entry.index))
            split = entry.calls and has(Ability.WORDS_BEFORE_CALL)
            joins = previous == "assistant" and not (split or has(Ability.ASSISTANT_TWICE))
        if joins:  # Calls come last in their entry, so words can follow only written ones.
            entry = self._renderer.calls_as_text(entries.pop()).followed_by(entry)
        entries.append(entry)

    def _place_system(self, entries: list[Entry]) -> list[Entry]:
        has = self._has
        users = [place for place, entry in enumerate(entries) if entry.role == "user"]
        if not users and not has(Ability.NO_USER):
            users = [sum(entry.role in SYSTEM_ROLES for entry in entries)]
            entries.insert(users[0], Entry("user"))
        if not users or entries[0].role not in SYSTEM_ROLES:
            return entries
        if not has(Ability.SYSTEM):
            place = users[0]
        elif entries[-1].role != "user" and self._moves_system():
            place = users[-1]
        else:
            return entries
        entries[place] = replace(entries[0], role="user").followed_by(entries[place])
        return entries[1:]

    def _moves_system(self) -> bool:
        """Whether the template shows the system text only inside a question that comes last."""
        return self._has(Ability.RESULTS) and not self._has(Ability.LASTING_SYSTEM)
