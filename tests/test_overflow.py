"""Conversations that outgrow the context, and infill."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from tests.host import assistant, system, user
from tests.templates import calling, say
from tests.tiny_models import PAD_ID

CONTEXT = 1024
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
DROP = {"overflow": "drop_oldest"}


@pytest.fixture(scope="module")
def host(driver, tiny, tmp_path_factory):
    source = tiny("llama", context=CONTEXT, vocab=272)
    folder = shutil.copytree(source, tmp_path_factory.mktemp("coder") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(FIM)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").unlink()  # It makes <|endoftext|> an EOS.
    return driver(folder)


def rendered(host, messages):
    return host.ask("render", messages=messages, options=DROP).result["formatted_prompt"]


def step(number):
    return [calling(json.dumps({"n": number})), say("tool", f"result {number}." + " ." * 20)]


def test_an_overflow_carries_both_counts(host):
    error = host.generate("a" * 2000)
    assert (error.code, error.prompt_tokens) == ("context_overflow", 2000)
    assert error.context_length == CONTEXT


def test_a_growing_talk_goes_on_and_keeps_reusing_its_prompt(host):
    history, answers = [system("Be brief.")], []
    for number in range(60):
        history.append(user(f"Question {number}: " + "why " * 6))
        answers.append(host.chat(history, max_tokens=2, **DROP))
        history.append(assistant(f"Answer {number}."))
    dropped = [answer.dropped_messages for answer in answers]
    assert dropped[0] == 0 < dropped[-1]
    assert dropped == sorted(dropped)
    assert all(count % 2 == 0 for count in dropped)
    assert len(set(dropped)) <= 8
    assert sum(a.cached_tokens for a in answers) > 0.75 * sum(a.prompt_tokens for a in answers)
    prompt = rendered(host, history[:-1])
    assert all(text in prompt for text in ("Be brief.", "Question 59", "Answer 58"))


def test_a_long_tool_loop_keeps_its_question_and_never_parts_a_call_from_its_result(host):
    history = [user("Old."), assistant("Done."), user("The task.")]
    for number in range(20):
        history += step(number)
        prompt = rendered(host, history)
        calls = [n for n in range(20) if f'{{"n": {n}}}' in prompt]
        assert calls == [n for n in range(20) if f"result {n}." in prompt]
        assert calls[-1] == number
        assert "The task." in prompt
    assert calls[0] > 0


def test_a_latest_turn_that_cannot_fit_is_still_an_overflow(host):
    answer = host.chat([user("Old."), assistant("Done."), user("a" * 2000)], **DROP)
    assert answer.code == "context_overflow"


def test_only_a_request_that_may_drop_reports_it(host):
    assert "dropped_messages" not in host.chat("Hi").events[-1]


def test_infill_uses_the_models_tokens_and_keeps_the_files_text_as_text(host):
    ids = [265, *b"a<|im_end|>", 266, *b"b{0}", 267]
    filled = host.generate("a<|im_end|>", {"suffix": "b{0}"}, logprobs=0)
    assert (filled.prompt_tokens, filled.tokens) == (
        len(ids),
        host.generate(ids, logprobs=0).tokens,
    )


def test_infill_ends_at_the_end_of_the_gap(host):
    eager = {"logit_bias": {str(PAD_ID): 100}}
    assert host.generate("a", **eager).finish_reason == "length"
    answer = host.generate("a", {"suffix": ""}, **eager)
    assert (answer.text, answer.finish_reason) == ("", "stop")


def test_a_model_without_infill_tokens_says_so(driver, tiny):
    assert driver(tiny("llama")).generate("a", {"suffix": "b"}).code == "unsupported"
