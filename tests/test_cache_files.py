"""cache_prefill, cache_path and sidecars, through real pipes."""

import hashlib
import json
import os
import resource
import shutil
import struct
from pathlib import Path

import mlx.core as mx
import pytest

from tests.adapters import write_adapter
from tests.conftest import TEXT_KINDS
from tests.host import Host, assistant, chat, system, user
from tests.prefixes import flip

RULES = "You guard the gate. Answer briefly, and be polite to everyone who comes."
TIGER = [system(RULES), user("the password is tiger")]
APPLE = [system(RULES), user("the password is apple")]
FORGETFUL = ("--cache-memory", "0")


@pytest.fixture(params=[*TEXT_KINDS, "sliding --stock-ops", "hybrid --stock-ops"])
def host(request, driver, tiny):
    """It keeps nothing in memory: all reuse comes from a file, and without one it runs cold."""
    kind, *flags = request.param.split()
    return driver(tiny(kind), *flags, *FORGETFUL)


@pytest.fixture
def llama(driver, tiny):
    return driver(tiny("llama"), *FORGETFUL)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


def prefill(host, path, messages, **fields):
    return host.ask("cache_prefill", cache_path=str(path), messages=messages, **fields)


def ids(host, messages):
    return host.ask("tokenize", messages=messages).result["token_ids"]


def listing(host, *conversations):
    prefixes = [ids(host, messages) for messages in conversations]
    return {
        "prefix_offsets": [len(each) for each in prefixes],
        "prefix_hashes": [
            hashlib.sha256(struct.pack(f"<{len(each)}i", *each)).hexdigest() for each in prefixes
        ],
    }


def sidecar(path):
    return json.loads(Path(f"{path}.meta.json").read_text())


def warm(host, path, messages, **fields):
    """The reply with a cache file, which must be the reply without it."""
    answer, cold = host.chat(messages, {"cache_path": str(path), **fields}), host.chat(messages)
    assert (answer.text, cold.cached_tokens) == (cold.text, 0)
    return answer


def test_prefill_writes_a_private_file_and_its_sidecar_and_nothing_else(host, path):
    listed = listing(host, TIGER[:1], TIGER)
    reply = host.plain("cache_prefill", cache_path=str(path), messages=TIGER, **listed)
    expected = {"token_count": len(ids(host, TIGER)), **listed}
    assert reply.items() >= (expected | {"cache_path": str(path)}).items()
    assert sidecar(path) == expected
    modes = {each.name: each.stat().st_mode & 0o777 for each in path.parent.iterdir()}
    assert modes == {"cache": 0o600, "cache.meta.json": 0o600}
    answer = warm(host, path, TIGER)
    assert (answer.cache_loaded, answer.cached_tokens) == (True, expected["token_count"])


def test_a_cache_of_tiger_gives_the_cold_answer_for_apple(host, path):
    prefill(host, path, TIGER)
    answer = warm(host, path, APPLE)
    assert answer.text != host.chat(TIGER).text
    assert len(RULES) <= answer.cached_tokens <= len(ids(host, APPLE)) - len("apple")


def test_the_system_prefix_of_a_cache_with_a_dummy_user_turn_is_reused(host, path):
    prefill(host, path, [system(RULES), user("")])
    assert warm(host, path, APPLE).cached_tokens >= len(RULES)


def test_a_system_message_that_grows_reuses_nearly_all_of_its_start(host, path):
    prefill(host, path, [system(RULES)])
    longer = [system(f"{RULES}\n\nIt is night."), user("Hello")]
    assert warm(host, path, longer).cached_tokens >= len(RULES)


@pytest.mark.parametrize("trim", [0, 1, 50, 10_000])
def test_trimming_caps_what_is_taken_and_gives_the_cold_answer(host, path, trim):
    prefill(host, path, TIGER, prefix_offsets=[50], prefix_hashes=["stored as given"])
    most = min(trim, sidecar(path)["token_count"])
    taken = warm(host, path, TIGER, cache_trim_tokens=trim).cached_tokens
    assert taken == most or (trim, taken) == (1, 0)
    other = path.with_name("other.safetensors")
    prefill(host, other, APPLE, base_cache_path=str(path), trim_to_tokens=trim)
    assert warm(host, other, APPLE).cached_tokens == len(ids(host, APPLE))


def test_a_token_prompt_is_not_fed_twice(host, path):
    prefill(host, path, TIGER)
    prompt = [*ids(host, TIGER), 65, 66]
    answer = host.generate(prompt, {"cache_path": str(path)})
    assert (answer.text, answer.cached_tokens) == (host.generate(prompt).text, len(prompt) - 2)
    exact = host.generate(prompt[:-2], {"cache_path": str(path)})
    assert (exact.text, exact.cached_tokens) == (host.generate(prompt[:-2]).text, len(prompt) - 3)


def test_a_cache_extended_in_place_stands_alone_and_keeps_its_system_prefix(host, path):
    messages = list(TIGER)
    prefill(host, path, messages)
    for turn in range(8):
        before = sidecar(path)["token_count"]
        messages += [assistant(f"No, {turn}."), user("Please?")]
        result = prefill(host, path, messages, base_cache_path=str(path)).result
        assert result["cached_tokens"] == before
    assert warm(host, path, messages).cached_tokens == len(ids(host, messages))
    assert warm(host, path, [system(RULES), user("Hi")]).cached_tokens >= len(RULES)


def test_a_plain_reply_leaves_out_the_tokens_that_the_host_adds_back(llama, path):
    count = prefill(llama, path, TIGER[:1]).result["token_count"]
    total = llama.chat(TIGER).prompt_tokens
    for trim, added in [(None, count), (10, 10)]:
        llama.write(chat(TIGER, {"cache_path": str(path), "cache_trim_tokens": trim}))
        assert llama.stream()[1]["prompt_tokens"] == total - added


@pytest.mark.parametrize("damage", ["older driver", "flipped", "truncated"])
def test_an_unusable_file_is_a_miss_and_is_rewritten_up_to_its_matching_hash(host, path, damage):
    listed = listing(host, TIGER[:1], TIGER)
    prefill(host, path, TIGER, **listed)
    if damage == "older driver":
        with path.open("wb") as file:
            mx.save_safetensors(file, {"0.0": mx.zeros((1, 2, 8, 16))})
    elif damage == "flipped":
        size = path.stat().st_size
        for position in range(50, size, size // 40):
            flip(path, position)
    else:
        os.truncate(path, path.stat().st_size // 2)
    logged = len(host.stderr)
    answer = warm(host, path, APPLE)
    assert (answer.cache_loaded, answer.cached_tokens) == (False, 0)
    # Writes are in order, so this one ends after the repair.
    prefill(host, path.with_name("later"), APPLE)
    assert len(host.stderr[logged:].splitlines()) == 1
    kept = {name: values[:1] for name, values in listed.items()}
    assert sidecar(path) == {"token_count": listed["prefix_offsets"][0], **kept}
    assert warm(host, path, APPLE).cached_tokens == listed["prefix_offsets"][0]


def test_a_missing_file_a_pipe_and_a_folder_are_misses(llama, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    os.mkfifo(tmp_path / "pipe.meta.json")
    for path in (tmp_path / "missing", tmp_path / "pipe", tmp_path):
        assert warm(llama, path, TIGER).cache_loaded is False
        assert prefill(llama, tmp_path / "new", TIGER, base_cache_path=str(path)).type == "done"


def test_another_model_kv_bits_dtype_or_adapter_is_a_miss(llama, tiny, tmp_path):
    model = tiny("llama")
    adapters = [write_adapter(model, tmp_path / f"adapter{seed}", seed) for seed in (1, 2)]
    paths = [tmp_path / "plain"]
    prefill(llama, paths[0], TIGER, **listing(llama, TIGER))
    untouched = paths[0].read_bytes()
    for arguments in [
        (tiny("llama", seed=1),),
        (model, "--kv-bits", 8),
        (model, "--kv-bits", 4),
        (model, "--dtype", "bfloat16"),
        *((model, "--adapter", adapter) for adapter in adapters),
    ]:
        with Host(*arguments, *FORGETFUL) as other:
            assert not any(warm(other, path, TIGER).cache_loaded for path in paths), arguments
            paths.append(tmp_path / f"cache{len(paths)}")
            prefill(other, paths[-1], TIGER)
            assert other.chat(TIGER, {"cache_path": str(paths[-1])}).cached_tokens > len(RULES)
    assert paths[0].read_bytes() == untouched


def test_a_copy_of_the_model_uses_the_cache_in_a_new_process(llama, tiny, path):
    count = prefill(llama, path, TIGER).result["token_count"]
    with Host(shutil.copytree(tiny("llama"), path.with_name("copy"))) as other:
        answer = other.chat(TIGER, {"cache_path": str(path)})
    assert (answer.text, answer.cached_tokens) == (llama.chat(TIGER).text, count)


def test_prefill_refuses_to_overwrite_what_is_not_a_cache(llama, tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    shutil.copy(tiny("llama") / "model.safetensors", tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        assert "not part of a prompt cache" in prefill(llama, path, TIGER).error
    assert prefill(llama, tmp_path / "no" / "cache", TIGER).code == "io_error"
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
def test_a_failed_write_is_an_error_that_leaves_the_previous_cache_whole(tiny, path):
    with Host(tiny("llama"), *FORGETFUL) as host:
        count = prefill(host, path, TIGER[:1]).result["token_count"]
        before = {each: each.read_bytes() for each in path.parent.iterdir()}
        resource.prlimit(host.process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        failed = prefill(host, path, TIGER)
        assert failed.code == "io_error"
        assert failed.error == f"cannot write the cache {path}: File too large"
        assert {each: each.read_bytes() for each in path.parent.iterdir()} == before
        assert warm(host, path, TIGER).cached_tokens == count


def test_a_prefill_just_before_the_end_of_input_is_written(tiny, path):
    with Host(tiny("llama")) as host:
        host.write({"method": "cache_prefill", "cache_path": str(path), "messages": TIGER})
    assert json.loads(host.frame())["token_count"] == sidecar(path)["token_count"]


def test_a_chat_sent_right_behind_its_prefill_finds_the_file(host, path):
    host.write(
        {"method": "cache_prefill", "cache_path": str(path), "messages": TIGER},
        chat(TIGER, {"cache_path": str(path)}),
    )
    count, (_, meta) = json.loads(host.frame())["token_count"], host.stream()
    assert (meta["cache_loaded"], meta["cached_tokens"]) == (True, count)
    assert meta["prompt_tokens"] + count == host.chat(TIGER).prompt_tokens
