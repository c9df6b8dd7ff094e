"""Finding, checking and loading models."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub as hub
import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm import convert, load

from mlx_driver.backends.model.loading import check_model, load_text_model, select_device
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import UNBOUNDED_CONTEXT, Checkpoint
from mlx_driver.utils.settings import Settings
from tests import oracle
from tests.adapters import write_adapter
from tests.conftest import TEXT_KINDS
from tests.host import Host, command

INDEX, WEIGHTS, NORM = "model.safetensors.index.json", "model.safetensors", "model.norm.weight"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
PROMPT = list(b"The quick brown fox")


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model [copy]")


def loaded(name, subfolder=None, prepare=None, tokenizer_size=265, **settings):
    checkpoint = Checkpoint.resolve(str(name), None, subfolder)
    return load_text_model(
        checkpoint, Settings(**settings), tokenizer_size=tokenizer_size, prepare=prepare
    )


def logits(network):
    return network(mx.array([PROMPT])).tolist()


def refusal(name, **arguments):
    with pytest.raises(DriverError) as caught:
        loaded(name, **arguments)
    assert caught.value.code == "load_failed"
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, changes):
    tensors = mx.load(str(path)) | changes
    mx.eval(tensors)
    mx.save_safetensors(str(path), {k: v for k, v in tensors.items() if v is not None})


def shard(model, index=True):
    tensors = mx.load(str(model / WEIGHTS))
    places = {name: SHARDS[number % 2] for number, name in enumerate(sorted(tensors))}
    for file in SHARDS:
        own = {name: tensors[name] for name in tensors if places[name] == file}
        mx.save_safetensors(str(model / file), own)
    (model / WEIGHTS).unlink()
    if index:
        (model / INDEX).write_text(json.dumps({"weight_map": places}))
    return model


def repeat_in_header(model):
    data = (model / WEIGHTS).read_bytes()
    (model / WEIGHTS).write_bytes(data.replace(b"layers.1.mlp.up_", b"layers.0.mlp.up_", 1))


def grow_tokenizer(model):
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    extra = tokenizer["added_tokens"][-1] | {"id": 265, "content": "<extra>"}
    edit_json(model / "tokenizer.json", added_tokens=[*tokenizer["added_tokens"], extra])


FAULTS = {
    f"missing the weight file {SHARDS[1]}": lambda m: (shard(m) / SHARDS[1]).unlink(),
    f"missing the weight file {SHARDS[0]}": lambda m: (shard(m, False) / SHARDS[0]).unlink(),
    "'../other.safetensors' leaves": lambda m: edit_json(
        shard(m) / INDEX, weight_map={NORM: "../other.safetensors"}
    ),
    f"Missing 1 parameters: {NORM}": lambda m: edit_tensors(m / WEIGHTS, {NORM: None}),
    "not in model: stray": lambda m: edit_tensors(m / WEIGHTS, {"stray": mx.zeros(1)}),
    f"shape (3,) for parameter {NORM}": lambda m: edit_tensors(m / WEIGHTS, {NORM: mx.zeros(3)}),
    "holds a second copy": lambda m: shutil.copy(m / WEIGHTS, m / "model-2.safetensors"),
    "duplicated tensor model.layers.0.mlp.up_proj": repeat_in_header,
    "is truncated: it has 100000": lambda m: os.truncate(m / WEIGHTS, 100_000),
    "is truncated: it has 0": lambda m: os.truncate(m / WEIGHTS, 0),
    "Git LFS pointer": lambda m: (m / WEIGHTS).write_text("version https://git-lfs"),
    "no safetensors weights": lambda m: (m / WEIGHTS).unlink(),
    "has no config.json": lambda m: (m / "config.json").unlink(),
    "config.json: Expecting": lambda m: (m / "config.json").write_text("{"),
    "model type 'unheard'": lambda m: edit_json(m / "config.json", model_type="unheard"),
    "tokenizer has 266 tokens": grow_tokenizer,
    "--trust-remote-code": lambda m: edit_json(m / "config.json", model_file="own.py"),
    "no such model folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_broken_model_ends_the_driver_with_one_line_naming_the_cause(model, cause):
    FAULTS[cause](model)
    request = '{"method": "ready"}\n'
    done = subprocess.run(command(model), input=request, capture_output=True, text=True)
    assert done.returncode > 0
    (line,) = done.stderr.splitlines()
    assert cause in line
    reply = json.loads(done.stdout.rstrip("\0"))
    assert (reply["code"], cause in reply["error"]) == ("load_failed", True)


@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_every_kind_loads_as_it_does_in_mlx_lm(tiny, kind):
    assert logits(loaded(tiny(kind))) == logits(oracle.stock(tiny(kind))[0])


def test_shards_a_stale_index_a_bom_a_home_path_and_a_subfolder_all_load(model, monkeypatch):
    right = logits(loaded(model))
    (model / INDEX).write_text(json.dumps({"weight_map": {NORM: SHARDS[0]}}))
    for path in model.glob("*config.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    assert logits(loaded(model)) == right
    monkeypatch.setenv("HOME", str(shard(model).parent))
    assert logits(loaded("~", subfolder=model.name)) == right


def test_mistyped_paths_are_not_looked_up_on_the_hub(model, monkeypatch):
    monkeypatch.setattr(hub, "snapshot_download", pytest.fail)
    monkeypatch.chdir(model.parent)
    Path("models").mkdir()
    for name in ("./typo", "models/typo", "~/typo", "a/b/c", ""):
        assert "no such model folder" in refusal(name)
    assert "is a file" in refusal(model / WEIGHTS)
    assert "no subfolder typo" in refusal(model, subfolder="typo")
    for subfolder in ("../model [copy]", str(model)):
        assert "leaves the model's folder" in refusal(model, subfolder=subfolder)


def test_a_models_own_code_runs_only_when_trusted(model):
    code = "open(__file__ + '.ran', 'w').close(); from mlx_lm.models.llama import Model, ModelArgs"
    (model / "own.py").write_text(code)
    edit_json(model / "config.json", model_file="own.py")
    assert "--trust-remote-code" in refusal(model)
    assert not (model / "own.py.ran").exists()
    loaded(model, trust_remote_code=True)
    assert (model / "own.py.ran").exists()


def test_a_quantised_model_and_an_adapter_answer_as_in_mlx_lm(tiny, tmp_path):
    convert(str(tiny("llama")), str(model := tmp_path / "q4"), quantize=True, q_group_size=32)
    adapter = str(write_adapter(model, tmp_path / "adapter"))
    assert logits(loaded(model)) == logits(load(str(model))[0])
    adapted = logits(loaded(model, adapter=adapter))
    assert adapted == logits(load(str(model), adapter_path=adapter)[0]) != logits(loaded(model))
    dtypes = {x.dtype for _, x in tree_flatten(loaded(model, dtype="float16").parameters())}
    assert dtypes == {mx.float16, mx.uint32}
    with Host(model) as host:
        assert host.generate(PROMPT, logprobs=0).tokens == oracle.greedy(model, PROMPT, 16)


def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path):
    model, name = tiny("llama"), "model.layers.3.mlp.up_proj.lora_b"
    adapter = write_adapter(model, tmp_path / "adapter")
    assert "has shape" in refusal(tiny("llama", hidden=32), adapter=str(adapter))
    edit_tensors(adapter / "adapters.safetensors", {"stray": mx.zeros(1)})
    assert "unexpected tensor stray" in refusal(model, adapter=str(adapter))
    edit_tensors(adapter / "adapters.safetensors", {name: None})
    assert f"missing tensor {name}" in refusal(model, adapter=str(adapter))
    (adapter / "adapter_config.json").write_text("{}")
    assert "missing key 'num_layers'" in refusal(model, adapter=str(adapter))
    (adapter / "adapters.safetensors").unlink()
    assert "has no adapters.safetensors" in refusal(model, adapter=str(adapter))
    assert "no such adapter folder" in refusal(model, adapter=str(tmp_path / "typo"))


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_weights_are_lazy_for_prepare_and_peak_near_their_own_size(tiny, dtype):
    model, seen = tiny("llama", hidden=256), []
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    network = loaded(model, dtype=dtype, prepare=lambda _: seen.append(mx.get_active_memory()))
    held = sum(array.nbytes for _, array in tree_flatten(network.parameters()))
    assert seen[0] - before < 0.1 * held
    assert 0.9 * held < mx.get_active_memory() - before
    assert mx.get_peak_memory() - before <= 1.2 * held


def test_a_vision_checkpoint_loads_as_its_language_model(tiny):
    import mlx_vlm

    assert Checkpoint.resolve(str(tiny("vlm"))).is_vision
    assert not Checkpoint.resolve(str(tiny("llama"))).is_vision
    whole = mlx_vlm.load(str(tiny("vlm")), trust_remote_code=False)[0]
    right = whole.language_model(mx.array([PROMPT])).logits
    assert mx.allclose(loaded(tiny("vlm"))(mx.array([PROMPT])), right, atol=1e-4)


def test_only_gemma_3s_one_spare_token_may_exceed_the_embedding(model):
    edit_json(model / "config.json", model_type="gemma3_text", vocab_size=262_144)
    checkpoint = Checkpoint.resolve(str(model))
    check_model(checkpoint, Settings(), 262_145)
    with pytest.raises(DriverError, match="262146 tokens"):
        check_model(checkpoint, Settings(), 262_146)


def test_a_missing_gpu_or_optiq_package_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "optiq", None)
    assert "needs the optiq package" in refusal(model, backend="optiq")
    if not mx.is_available(mx.gpu):
        with pytest.raises(DriverError, match="no GPU"):
            select_device(Settings(device="gpu"))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({"rope_scaling": YARN}, 16384),
        ({"rope_scaling": YARN | {"rope_type": "llama3"}}, 4096),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 8192),
        ({"rope_scaling": {"type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 4096),
        ({"text_config": {"max_position_embeddings": 77}}, 77),
        ({"max_position_embeddings": None, "n_positions": 1024}, 1024),
        ({"max_position_embeddings": None, "vocab_size": None}, UNBOUNDED_CONTEXT),
    ],
)
def test_the_context_length_follows_the_config(model, changes, length):
    edit_json(model / "config.json", **changes)
    checkpoint = Checkpoint.resolve(str(model))
    assert (checkpoint.context_length, checkpoint.vocab_size) == (length, 265)


def test_mlx_lm_imports_lightly_under_any_file_limit_and_still_works_in_full(tiny):
    code = f"""
import resource, sys
from concurrent.futures import ThreadPoolExecutor
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
from mlx_driver.backends.device.libraries import lm_module
list(ThreadPoolExecutor().map(lm_module, ["utils", "models.cache", "tool_parsers.json_tools"] * 2))
assert not {{"transformers", "huggingface_hub"}} & sys.modules.keys()
import mlx_lm.generate
from mlx_lm import generate, load
model, tokenizer = load({str(tiny("llama"))!r})
assert isinstance(tokenizer, mlx_lm.utils.TokenizerWrapper)
print(generate(model, tokenizer, {PROMPT}, max_tokens=4))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert done.stdout == bytes(oracle.greedy(tiny("llama"), PROMPT, 4)) + b"\n", done.stderr


def test_a_cuda_install_that_finds_no_gpu_is_not_silently_run_on_the_cpu(tmp_path, monkeypatch):
    (tmp_path / "mlx_cuda_13.libs").mkdir()
    monkeypatch.setattr(mx, "__file__", str(tmp_path / "mlx" / "core.so"))
    monkeypatch.setattr(mx, "is_available", lambda device: False)
    monkeypatch.setattr(mx, "set_default_device", lambda device: None)
    with pytest.raises(DriverError, match="force-reinstall"):
        select_device(Settings())
    select_device(Settings(device="cpu"))
