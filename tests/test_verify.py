"""`mlx-driver verify` passes a sound model, and each of its checks fails on its own fault."""

import hashlib
import json
import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_driver.commands.verify.agreement import compare
from mlx_driver.commands.verify.outcome import Failure
from mlx_driver.commands.verify.replies import Done, Reply
from mlx_driver.utils.protocol.events import Alternative, Logprob
from tests import tiny_encoders
from tests.host import command, without_gpu_notes

SHORTCUTS = {"batched", "speculative", "warm from a file", "warm from memory"}


class Verified:
    def __init__(self, model, *flags, env=None):
        self.process = subprocess.run(
            command("verify", model, "--json", *flags),
            capture_output=True,
            text=True,
            env=os.environ | (env or {}),
            check=False,
        )
        assert "Traceback" not in self.process.stderr, self.process.stderr
        self.report = json.loads(self.process.stdout)
        self.detail = {each["check"]: each["detail"] for each in self.report["checks"]}
        self.failed, self.skipped = (
            {each["check"] for each in self.report["checks"] if each["status"] == status}
            for status in ("fail", "skip")
        )
        assert self.process.returncode == bool(self.failed) == (not self.report["passed"])


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("llama", layers=2), tmp_path / "model")


@pytest.fixture(scope="module")
def recorded(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("verify") / "replies.json"
    return path, Verified(tiny("llama", layers=2), "--record", path)


@pytest.fixture
def faulty(tiny, tmp_path):
    """Verify a sound model with a driver that has run `code` first."""

    def verify(code):
        guarded = f"import sys\nif 'verify' not in sys.orig_argv:\n    exec({code!r}, {{}})\n"
        (tmp_path / "sitecustomize.py").write_text(guarded)
        return Verified(tiny("llama", layers=2), env={"PYTHONPATH": str(tmp_path)})

    return verify


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weight(model, name, change):
    weights = mx.load(str(model / "model.safetensors"))
    weights[name] = change(weights[name])
    mx.eval(weights)
    mx.save_safetensors(str(model / "model.safetensors"), weights)


def test_a_sound_model_passes_with_a_table_and_a_report(tiny, recorded):
    _, result = recorded
    weights = (tiny("llama", layers=2) / "model.safetensors").read_bytes()
    assert (result.failed, result.skipped, result.report["tolerance"]) == (set(), set(), 0)
    assert result.report["weights_sha256"] == {
        "model.safetensors": hashlib.sha256(weights).hexdigest()
    }
    assert result.report["versions"]["mlx"] == metadata.version("mlx")
    *rows, engine, summary = without_gpu_notes(result.process.stderr).splitlines()
    used = result.report["engine"]
    assert all(name in engine for name in (used["device"], used["attention"], *used["shortcuts"]))
    assert [row.partition("  ")[0] for row in rows] == list(result.detail)
    assert summary == "18 passed, 0 failed, 0 skipped"


def test_a_recurrent_16_bit_model_passes_and_leaves_the_cache_folder_alone(tiny, tmp_path):
    result = Verified(tiny("hybrid", layers=2, dtype="bfloat16"), "--cache-dir", tmp_path)
    assert (result.failed, result.skipped, result.report["tolerance"]) == (set(), set(), 0.25)
    assert not list(tmp_path.iterdir())


def test_a_vision_model_is_shown_an_image_and_fails_if_it_is_blind(tiny, tmp_path):
    sound = Verified(tiny("vlm", layers=2))
    assert not sound.failed and "depends on its pixels" in sound.detail["image"]
    blind = shutil.copytree(tiny("vlm", layers=2), tmp_path / "blind")
    edit_weight(blind, "connector.modality_projection.proj.weight", lambda weight: weight * 0)
    assert Verified(blind).failed == {"image"}


def test_a_recording_made_by_the_first_release_still_compares(model):
    path = Path(__file__).parent / "fixtures" / "recording-1.json"
    assert Verified(model, "--replay", path).detail["replay"].startswith("2 of 2 replies equal")


def test_a_drafter_is_made_to_draft(tiny):
    result = Verified(tiny("llama", layers=2), "--drafter", tiny("llama", layers=2, seed=1))
    accepted, _, drafted = result.detail["speculative"].partition("; ")[2].split()[:3]
    # Another model's guesses are nearly all wrong, and looked-up ones mostly right.
    assert not result.failed and int(accepted) < int(drafted) / 4


def test_without_a_template_only_its_check_is_skipped(model):
    (model / "chat_template.jinja").unlink()
    result = Verified(model)
    assert (result.failed, result.skipped) == (set(), {"chat boundaries"})
    assert "no chat template" in result.detail["chat boundaries"]


def test_a_template_may_keep_the_stop_token_for_its_latest_turn(model):
    template = model / "chat_template.jinja"
    end = "('<|im_end|>' if loop.last else '<|endoftext|>') ~ '\\n' }}\n{%- endfor"
    own = template.read_text()
    template.write_text(own.replace("'<|im_end|>\\n' }}\n{%- endfor", end))
    assert template.read_text() != own
    assert not Verified(model).failed


def test_a_model_that_does_not_load_fails(model):
    os.truncate(model / "model.safetensors", 5000)
    result = Verified(model)
    assert (result.failed, "model.safetensors" in result.detail["load"]) == ({"load"}, True)


def test_a_lossy_tokenizer_and_a_wrong_stop_token_fail(model, recorded):
    edit_json(model / "tokenizer.json", normalizer={"type": "Lowercase"})
    result = Verified(model, "--replay", recorded[0])
    assert result.failed == {"round trips", "chat boundaries", "tool loop", "replay"}
    assert "has other ids" in result.detail["replay"]

    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|im_end|>", "<|endoftext|>"))
    edit_json(model / "tokenizer.json", normalizer=None)
    result = Verified(model)
    assert result.failed == {"chat boundaries"}
    assert "replies stop only at" in result.detail["chat boundaries"]


@pytest.mark.parametrize(("factor", "cause"), [(float("nan"), "not finite"), (0, "not depend")])
def test_ruined_weights_fail_the_cold_run(model, factor, cause):
    edit_weight(model, "model.norm.weight", lambda weight: weight * factor)
    result = Verified(model)
    assert cause in result.detail["cold"]
    assert ("cold" in result.failed, result.skipped) == (True, SHORTCUTS)


def test_replay_passes_until_the_model_changes_and_then_keeps_the_recording(model, recorded):
    path = shutil.copy(recorded[0], model.parent)
    assert "5 of 5 replies equal" in Verified(model, "--replay", path).detail["replay"]
    edit_weight(model, "model.layers.0.mlp.up_proj.weight", lambda weight: -weight)
    result = Verified(model, "--replay", path, "--record", path)
    assert (result.failed, result.skipped) == ({"replay"}, {"record"})
    assert result.detail["replay"].endswith("changed since: weights")
    assert (model.parent / "replies.json").read_bytes() == recorded[0].read_bytes()


def test_a_file_that_is_no_recording_is_refused_in_one_line(model):
    arguments = command("verify", model, "--replay", model / "config.json")
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


LAX = """
import secrets
from mlx_driver.handlers import options, prompts
from mlx_driver.utils.protocol import decoding
from mlx_driver.utils.chat.escape import Escaper

decode, encode = decoding.decode, prompts.encode

def lax(value):
    asked = value.get("options", {})
    for message in value.get("messages", ()):
        message["role"] = message["role"].lower()
    if asked.get("temperature") == 2.5:
        asked["temperature"] = 2
    if asked.get("max_tokens") == 5:
        asked["max_tokens"] = 6
    asked.pop("seed", None)
    return decode(value)

decoding.decode = lax
prompts.encode = lambda language, request, prompt, *more: encode(
    language, request, prompt[:9] if isinstance(prompt, list) else prompt, *more
)
Escaper.text = lambda self, text, **_: text
"""


def test_a_lax_driver_fails_the_checks_of_requests(faulty):
    expected = {"text stays text", "roles", "budgets", "temperatures", "overflow", "seeds"}
    assert faulty(LAX).failed == expected | {"scores"}


CARELESS = """
from mlx_driver.stdio import encoding

tagged = encoding.tagged
encoding.tagged = lambda *event: tagged(*event).replace(b"Oslo", b"oslo").replace(
    b"Lima", b"lima"
).replace(b"1.10", b"1.1")
"""


def test_arguments_that_come_back_changed_fail(faulty):
    result = faulty(CARELESS)
    assert result.failed == {"tool loop", "hard arguments"}
    assert result.detail["hard arguments"] == '"1.10" came back as "1.1"'


WRONG = """
from mlx_driver.backends.kv.state import State
from mlx_driver.backends.model.runner import Runner
from mlx_driver.backends.prefix_cache.tree import PrefixTree

forward, find, append, rewind = Runner.forward, PrefixTree.find, State.append, State.rewind

def zeroed(arrays):
    return [x._replace(data=x.data * 0) for x in arrays]

def spoil(state):
    length, arrays = state.length, state.read(0, state.length)
    rewind(state, 0)
    append(state, zeroed(arrays), length)

def crossed(self, feeds, draws=None):
    logits = forward(self, feeds, draws)
    if all(feed.outputs == 1 for feed in feeds):
        logits.rows.reverse()
    return logits

def bad_find(self, keys, whole=False):
    if (state := find(self, keys, whole)).length:
        spoil(state)
    return state

def bad_rewind(self, length, savepoint=None):
    undoes = length < self.length
    rewind(self, length, savepoint)
    if undoes:
        spoil(self)

Runner.forward, PrefixTree.find, State.rewind = crossed, bad_find, bad_rewind
State.append = lambda self, arrays, count: append(self, zeroed(arrays), count)
"""


def test_shortcuts_that_change_a_reply_fail(faulty):
    result = faulty(WRONG)
    assert result.failed == SHORTCUTS
    assert all(result.detail[check].startswith("token ") for check in SHORTCUTS)


IDLE = """
from mlx_driver.backends.engine.scheduler import Scheduler
from mlx_driver.backends.engine.speculation.drafts import Drafts
from mlx_driver.backends.prefix_cache.restore import Restore
from mlx_driver.backends.prefix_cache.tree import PrefixTree

def unread(self, known, source):
    return known
    yield

plan = Scheduler.plan
Scheduler.plan = lambda *given: dict(list(plan(*given).items())[:1])
Drafts.propose = PrefixTree.store = lambda *_: None
Restore.extend = unread
"""


def test_shortcuts_that_are_not_taken_fail(faulty):
    result = faulty(IDLE)
    assert result.failed == SHORTCUTS
    assert not any(result.detail[check].startswith("token ") for check in SHORTCUTS)


def reply(*tokens):
    """At each position, token + 1 was 0.1 behind and token + 2 was 3 behind."""
    behind = {0: -1.0, 1: -1.1, 2: -4.0}
    entries = [
        Logprob(token, "", -1.0, [Alternative(token + n, "", x) for n, x in behind.items()])
        for token in tokens
    ]
    done = Done("length", 1, len(tokens), 0, 0, 0, 0, logprobs=entries)
    return [Reply("", done)]


def test_replies_may_part_only_at_a_near_tie_and_only_with_a_tolerance():
    cold = reply(10, 20, 30)
    assert compare(cold, reply(10, 21, 99), 0.25) == "0 of 1 replies equal, 1 up to a near tie"
    for tokens, tolerance in [
        ((10, 21, 99), 0),
        ((10, 21, 99), 0.05),
        ((10, 22, 30), 0.25),
        ((10, 99, 30), 0.25),
        ((10, 20), 0.25),
    ]:
        with pytest.raises(Failure):
            compare(cold, reply(*tokens), tolerance)


MISSCORED = """
from mlx_driver.backends.engine.scoring import Scorer

read = Scorer.read
Scorer.read = lambda self, logits: read(self, logits * 2)
"""


def test_scores_that_generation_would_not_give_fail(faulty):
    assert faulty(MISSCORED).failed == {"scores"}


LEAKY = """
import sys

if "verify" not in sys.orig_argv:
    from mlx_driver.backends.model.encoder.runner import EncoderRunner

    encode = EncoderRunner.encode
    EncoderRunner.encode = lambda *given: (rows := encode(*given)) + rows.std(axis=0)
"""


@pytest.mark.parametrize("kind", ["modernbert", "bert-reranker"])
def test_an_encoder_passes_unless_its_texts_affect_each_other_or_it_has_changed(tmp_path, kind):
    model, saved = tiny_encoders.build(kind, tmp_path), tmp_path / "results.json"
    assert not Verified(model, "--record", saved).failed
    (tmp_path / "sitecustomize.py").write_text(LEAKY)
    leaky = Verified(model, "--replay", saved, env={"PYTHONPATH": str(tmp_path)})
    assert ("batched" in leaky.failed, "replay" in leaky.failed) == (True, False)
    edit_json(model / "config.json", norm_eps=1.0, layer_norm_eps=1.0)
    assert Verified(model, "--replay", saved).failed == {"replay"}
