"""`embed` and `rerank` give what sentence-transformers gives, as jobs of the engine."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from tests import tiny_encoders
from tests.conftest import PATHS, SMOL
from tests.endurance import embeddings
from tests.host import Host, user
from tests.tiny_encoders import LENGTH, QUERY, TEXTS

RECORDED = json.loads((Path(__file__).parent / "fixtures" / "encoders.json").read_text())
MINI = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    @functools.cache
    def build(kind):
        return tiny_encoders.build(kind, tmp_path_factory.mktemp("encoder"))

    return build


@pytest.fixture
def host(driver, encoder):
    return driver(encoder("modernbert"))


def embedded(host, texts, **fields):
    return np.array(host.ask("embed", input=texts, **fields).result["embeddings"])


def results(host, kind):
    """In the form of the recording."""
    if "reranker" in kind:
        return host.ask("rerank", query=QUERY, documents=TEXTS, truncate=True).result["scores"]
    vectors = [*embedded(host, TEXTS, truncate=True), *embedded(host, QUERY, prompt_name="query")]
    return np.array(vectors)[:, :: len(vectors[0]) // 12]


# The rerankers' bodies are the embedders', so one path is enough for most of them.
CASES = [(kind, ()) for kind in RECORDED]
CASES += [(x, ("--stock-ops",)) for x in RECORDED if "reranker" not in x or x == "bert-reranker"]


@pytest.mark.parametrize(("kind", "path"), CASES, ids=lambda x: "".join(x))
def test_each_family_gives_what_sentence_transformers_gives(encoder, kind, path):
    with Host(encoder(kind), *path, env={"MLX_DEBUG": "1"}) as host:
        found = results(host, kind)
    assert found == pytest.approx(np.array(RECORDED[kind]), rel=2e-4, abs=2e-4)
    assert "cannot be recorded" not in host.stderr


def test_bfloat16_is_close_to_float32(encoder):
    with Host(encoder("xlm-roberta"), "--dtype", "bfloat16") as host:
        assert results(host, "xlm-roberta") == pytest.approx(
            np.array(RECORDED["xlm-roberta"]), abs=0.02
        )


@pytest.mark.parametrize("kind", ["gemma3", "qwen3-reranker"])
def test_an_mlx_conversion_in_8_bits_is_close_to_its_source(encoder, tmp_path, kind):
    """Conversions keep only the top folder's files, with the dense layers among the weights."""
    source, folder = encoder(kind), tmp_path / f"{kind}-8bit"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("[0-9]_*"))
    weights = mx.load(str(source / "model.safetensors"))
    for index, file in enumerate(sorted(source.glob("*_Dense/*.safetensors"))):
        weights[f"dense.{index}.weight"] = mx.load(str(file))["linear.weight"]
    for name, array in list(weights.items()):
        if array.ndim == 2 and array.shape[1] % 32 == 0:
            names = (name.replace("weight", part) for part in ("weight", "scales", "biases"))
            weights.update(zip(names, mx.quantize(array, 32, 8), strict=True))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    config = json.loads((source / "config.json").read_text())
    config["quantization"] = {"group_size": 32, "bits": 8}
    (folder / "config.json").write_text(json.dumps(config))
    with Host(folder) as host:
        error = results(host, kind) - np.array(RECORDED[kind])
    assert np.abs(error).max() < 0.1 * np.abs(RECORDED[kind]).max()


@PATHS
def test_requests_share_passes_without_padding_and_get_their_own_vectors(driver, encoder, path):
    host = driver(encoder("modernbert"), *path)
    texts = [f"{n} {TEXTS[5][: 3 * n % 50]}" for n in range(60)]
    alone = [host.ask("embed", input=text).result for text in texts]
    before = host.stats()
    answers = host.together([{"method": "embed", "input": [text]} for text in texts * 3])
    after = host.stats()
    vectors = np.array([answer.result["embeddings"] for answer in answers])
    assert vectors == pytest.approx(np.array([x["embeddings"] for x in alone] * 3), abs=1e-5)
    tokens = 3 * sum(each["prompt_tokens"] for each in alone)
    assert after["computed_tokens"] - before["computed_tokens"] == tokens
    assert after["steps"] - before["steps"] < len(answers)


def test_a_short_request_passes_a_long_one_which_can_be_cancelled(host):
    long = host.send("embed", input=[TEXTS[5]] * 8000)
    host.until(long, "progress")
    assert embedded(host, "short").shape == (1, 64)
    host.cancel(long)
    *progress, ending = host.until(long)
    assert (ending["finish_reason"], len(progress) < 4000) == ("cancelled", True)


def test_fewer_dimensions_are_the_first_ones_normalised_again(host):
    (whole,), (cut,) = embedded(host, "a text"), embedded(host, "a text", dimensions=8)
    assert cut == pytest.approx(whole[:8] / np.linalg.norm(whole[:8]), abs=1e-6)


def test_a_misplaced_or_camel_case_field_is_obeyed(host):
    given = embedded(host, "a", promptName="query", options={"dimensions": 8})
    assert np.array_equal(given, embedded(host, "a", prompt_name="query", dimensions=8))


def test_a_text_that_spells_a_control_token_stays_text(host):
    ids = host.ask("tokenize", text="a[SEP]b").result["token_ids"]
    assert ids[1:-1] == list(b"a[SEP]b")
    assert host.ask("embed", input="a[SEP]b").result["prompt_tokens"] == len(ids) + len("> ")


def test_a_huge_text_is_truncated_as_a_long_one_is(host):
    huge = TEXTS[-1] + "word " * 4_000_000
    assert embedded(host, huge, truncate=True) == pytest.approx(
        embedded(host, TEXTS[-1], truncate=True)
    )


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"input": ["a", "a" * LENGTH]}, "context_overflow", f"input[1] has {LENGTH + 4} tokens"),
        ({"input": "a " * 10**6}, "context_overflow", "input has at least"),
        ({"input": "a", "prompt_name": "q"}, "invalid_request", "query, usual, document"),
        ({"input": "a", "dimensions": 65}, "invalid_request", "only 64"),
        ({"input": [1]}, "invalid_request", "input[0]"),
        ({"input": [""] * 70_000}, "limit_exceeded", "limits.texts"),
    ],
)
def test_a_bad_request_names_its_cause(host, fields, code, cause):
    answer = host.ask("embed", **fields)
    assert (answer.code, cause in answer.error) == (code, True), answer.error
    assert host.plain("embed", input=[]) == {"embeddings": [], "prompt_tokens": 0}


def test_a_model_lists_its_methods_and_refuses_the_others(driver, host, tiny):
    described = host.plain("capabilities")
    assert described["methods"] == ["capabilities", "ready", "tokenize", "embed", "stats", "cancel"]
    assert described["model_kind"] == "embedding"
    assert described["features"]["model_max_length"] == LENGTH
    assert host.chat([user("a")]).code == "unsupported"
    assert host.ask("rerank", query="a", documents=["b"]).code == "unsupported"
    writer = driver(tiny("llama", layers=2))
    assert {"score", "embed", "rerank"} & {*writer.plain("capabilities")["methods"]} == {"score"}
    assert "needs an embedding model" in writer.ask("embed", input="a").error


FLAKY = """
import itertools
from mlx_driver import cli
from mlx_driver.backends.model.encoder.runner import EncoderRunner

def forward(self, *arguments, stock=EncoderRunner.forward, passes=itertools.count(1)):
    result = stock(self, *arguments)
    if next(passes) % 3 == 0:
        raise MemoryError
    return result

EncoderRunner.forward = forward
cli.main()
"""


def test_little_memory_and_failed_passes_change_no_vector(host, encoder):
    def launch(*arguments):
        return [sys.executable, "-c", FLAKY, *map(str, arguments)]

    texts = [TEXTS[4][n:] for n in range(40)]
    memory = host.stats()["memory"]["weights"] + (4 << 20)
    with Host(encoder("modernbert"), "--memory", memory, launch=launch) as tight:
        assert embedded(tight, texts) == pytest.approx(embedded(host, texts), abs=1e-5)
        refused = tight.ask("embed", input=["a", TEXTS[-1]], truncate=True)
    assert (refused.code, "text 1 has 1200 tokens" in refused.error) == ("limit_exceeded", True)


def test_a_damaged_row_fails_only_the_texts_that_use_it(encoder, tmp_path):
    folder = shutil.copytree(encoder("bert"), tmp_path / "bert")
    weights = mx.load(str(encoder("bert") / "model.safetensors"))
    weights["embeddings.word_embeddings.weight"][ord("!")] = float("nan")
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    with Host(folder) as host:
        answers = host.together([{"method": "embed", "input": x} for x in ("ab", "a!", "ab")])
    assert "not finite" in answers[1].error
    assert answers[0].result == answers[2].result


@pytest.mark.parametrize(
    ("changes", "removed", "cause"),
    [
        ({"model_type": "mpnet"}, None, "of the type 'mpnet'"),
        ({"position_embedding_type": "alibi"}, None, "must be absolute"),
        ({}, "1_Pooling/config.json", "1_Pooling/config.json is missing"),
    ],
)
def test_an_encoder_that_would_be_wrong_does_not_load(encoder, tmp_path, changes, removed, cause):
    folder = shutil.copytree(encoder("bert"), tmp_path / "bert")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    if removed:
        (folder / removed).unlink()
    with Host(folder) as host:
        answer = host.ask("ready")
    assert (answer.code, cause in answer.error) == ("load_failed", True), answer.error


def test_published_models_give_the_figures_of_their_cards():
    with Host(MINI) as host:
        vector = embedded(host, "This is an example sentence")[0]
        assert host.ask("embed", input="word " * 300).context_length == 256
    assert vector[:3] == pytest.approx([0.0676569, 0.0634959, 0.0487131], abs=1e-6)
    query = "How many people live in Berlin?"
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square"
        " kilometers.",
        "Berlin is well known for its museums.",
    ]
    with Host("cross-encoder/ms-marco-MiniLM-L6-v2") as host:
        scores = host.ask("rerank", query=query, documents=documents).result["scores"]
        long = host.ask("rerank", query=query, documents=["", "word " * 600])
    assert scores == pytest.approx([8.607138, -4.320078], abs=1e-4)
    assert "documents[1], with the query, has 610 tokens" in long.error


def test_the_example_answers_from_the_right_file(tmp_path):
    (tmp_path / "pets.md").write_text("# Pets\n\nThe office cat is called Biscuit.\n")
    (tmp_path / "it.md").write_text("\ufeff# IT\r\n\r\nPrint less.\r\n\r\nThe wifi is Harbour.\r\n")
    example = Path(__file__).parents[1] / "examples" / "ask_docs.py"
    command = [sys.executable, example, tmp_path, "What is the wifi called?", SMOL]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.endswith(f"Source: {tmp_path / 'it.md'}:5\n")


def test_a_short_soak_ends_each_request_once_and_rightly(encoder):
    tally, _ = embeddings.run(encoder("modernbert"), 300)
    assert tally.keys() == {"answered", "cancelled", "context_overflow"}
