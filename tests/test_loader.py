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

from mlx_driver.backends.model.loading import load_text_model, select_device
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.hub.checkpoint import UNBOUNDED_CONTEXT, Checkpoint
from mlx_driver.utils.settings import Settings
from mlx_driver.utils.sizes import format_size
from tests import oracle
from tests.adapters import write_adapter
from tests.conftest import TEXT_KINDS
from tests.host import Host, command, user

INDEX, WEIGHTS, NORM = "model.safetensors.index.json", "model.safetensors", "model.norm.weight"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
PROMPT = list(b"The quick brown fox")


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model [copy]")


def loaded(name, subfolder=None, prepare=None, **settings):
    checkpoint = Checkpoint.resolve(str(name), None, subfolder)
    return load_text_model(checkpoint, Settings(**settings), prepare=prepare)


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
    tokenizer["model"]["vocab"] |= {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    tokenizer["model"]["vocab"]["ab"] = 265
    edit_json(model / "tokenizer.json", model=tokenizer["model"])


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
    assert logits(loaded(tiny(kind))) == [oracle.logits(tiny(kind), PROMPT).tolist()]


def test_shards_a_stale_index_a_bom_a_home_path_and_a_subfolder_all_load(model, monkeypatch):
    right = logits(loaded(model))
    (model / INDEX).write_text(json.dumps({"weight_map": {NORM: SHARDS[0]}}))
    (model / "hf_quant_config.json").write_text("{}")
    for path in model.glob("*config.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    assert logits(loaded(model)) == right
    monkeypatch.setenv("HOME", str(shard(model).parent))
    assert logits(loaded("~", subfolder=model.name)) == right


@pytest.mark.parametrize("kind", ["llama", "vlm"])
def test_a_bom_on_every_text_file_changes_no_answer(tiny, tmp_path, kind):
    marked = shutil.copytree(tiny(kind), tmp_path / "marked")
    for path in [*marked.glob("*.json"), *marked.glob("*.jinja")]:
        path.write_text(path.read_text("utf-8"), encoding="utf-8-sig")
    request = {"messages": [user("Hi")], "options": {"temperature": 0, "max_tokens": 8}}
    with Host(tiny(kind)) as plain, Host(marked) as host:
        assert host.ask("chat", **request).text == plain.ask("chat", **request).text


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


def test_spare_tokens_past_the_embedding_fail_only_the_prompt_that_uses_one(tiny, model):
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    spare = [added[-1] | {"id": 265 + n, "content": f"<spare{n}>"} for n in range(2)]
    right = oracle.greedy(tiny("llama"), PROMPT, 16)
    edit_json(model / "tokenizer.json", added_tokens=added + spare)
    with Host(model) as host:
        assert "no embedding for its token 266" in host.generate("a <spare1>").error
        assert host.generate(PROMPT, logprobs=0).tokens == right
        form = {"type": "regex", "pattern": "[ab]{3}"}
        assert len(host.generate(PROMPT, response_format=form).text) == 3


def test_a_spare_token_is_refused_beside_an_image_too(tiny, tmp_path):
    model = shutil.copytree(tiny("vlm"), tmp_path / "vlm")
    rows = Checkpoint.resolve(str(model)).embedding_rows
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    free = range(added[-1]["id"] + 1, rows + 1)
    spare = [added[-1] | {"id": n, "content": f"<spare{n}>"} for n in free]
    edit_json(model / "tokenizer.json", added_tokens=added + spare)
    images = [str(Path(__file__).parents[1] / "examples" / "circle.png")]
    with Host(model) as host:
        request = {"images": images, "options": {"max_tokens": 2}}
        refused = host.ask("generate", prompt=f"<image><spare{rows}>", **request)
        assert f"no embedding for its token {rows}" in refused.error
        assert host.ask("generate", prompt="<image>a", **request).type == "done"


def test_the_embedding_is_measured_in_the_weights(model):
    """Llama 3.2 Vision reads eight more tokens than it writes."""
    tables = {"model.embed_tokens": 273, "position.embeddings": 9, "ngram.embeddings": 999}
    edit_tensors(model / WEIGHTS, {f"{k}.weight": mx.zeros((n, 2)) for k, n in tables.items()})
    checkpoint = Checkpoint.resolve(str(model))
    assert (checkpoint.vocab_size, checkpoint.embedding_rows) == (265, 273)


NAN, INFINITY = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("file", "changes", "key"),
    [
        *[("config", {"num_hidden_layers": bad}, "") for bad in ("4", "four", 4.5, 0, None, True)],
        *[("config", {"rope_theta": bad}, "") for bad in (NAN, INFINITY, 0, "1e4")],
        ("config", {"rope_theta": {"__float__": "NaN"}}, ""),
        ("config", {"rms_norm_eps": -1}, ""),
        ("config", {"attention_bias": "false"}, ""),
        ("config", {"max_position_embeddings": "8k"}, ""),
        ("config", {"rope_scaling": {"factor": NAN}}, "rope_scaling.factor"),
        ("config", {"rope_scaling": {"long_factor": [1, NAN]}}, "rope_scaling.long_factor[1]"),
        ("config", {"quantization": {"bits": "4"}}, "quantization.bits"),
        ("config", {"text_config": {"hidden_size": -1}}, "text_config.hidden_size"),
        *[("generation_config", {"temperature": bad}, "") for bad in ("0.3", NAN, -1, INFINITY)],
        ("generation_config", {"top_p": 90}, ""),
        ("generation_config", {"top_k": NAN}, ""),
        ("generation_config", {"eos_token_id": ["2"]}, ""),
    ],
)
def test_a_bad_value_in_a_config_names_its_key(model, file, changes, key):
    edit_json(model / f"{file}.json", **changes)
    assert f"/{file}.json: {key or next(iter(changes))} " in refusal(model)


def test_a_null_that_the_architecture_cannot_run_with_is_named(model):
    edit_json(model / "config.json", rope_theta=None)
    with Host(model) as host:
        answer = host.ask("ready")
    assert (answer.code, "has null for rope_theta" in answer.error) == ("load_failed", True)


def test_odd_values_that_real_configs_hold_are_accepted(model):
    odd = {"time_step_limit": [0, INFINITY], "id2label": {"0": "1"}, "transformers_version": "5.0"}
    edit_json(model / "config.json", **odd, rope_scaling=None, sliding_window_pattern="LLLG")
    edit_json(model / "generation_config.json", top_k=-1, temperature=None, top_p=1)
    assert Checkpoint.resolve(str(model)).vocab_size == 265


def test_gguf_and_other_formats_say_what_to_use(model, tmp_path):
    (file := tmp_path / "gguf" / "Model-Q4_K_M.gguf").parent.mkdir()
    file.write_bytes(b"GGUF" + bytes(20))
    for name in (file, file.parent, "hf.co/owner/Model-GGUF:Q4_K_M", "owner/repo/model.gguf"):
        assert "GGUF format" in refusal(name)
    assert f"choose a --subfolder ({model.name})" in refusal(tmp_path)
    edit_json(model / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "quantised with bitsandbytes" in refusal(model)
    (model / WEIGHTS).rename(model / "pytorch_model.bin")
    assert "saved as safetensors" in refusal(model)


def test_weights_that_cannot_fit_are_refused_before_they_are_read(model):
    size = sum(array.nbytes for array in mx.load(str(model / WEIGHTS)).values())
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    message = refusal(model, memory=size * 3 // 4)
    assert mx.get_peak_memory() - before < size / 10
    assert f"take {format_size(size)}, and --memory allows {format_size(size * 3 // 4)}" in message
    loaded(model, memory=size * 3 // 4, dtype="float16")


def test_a_user_with_no_home_runs_a_folder_and_is_told_where_downloads_need_one(model):
    code = """
import os, pwd
for name in [n for n in os.environ if n in ("HOME", "XDG_CACHE_HOME") or n.startswith("HF_")]:
    del os.environ[name]
os.environ["HF_HUB_OFFLINE"] = "1"
pwd.getpwuid = {}.__getitem__
from mlx_driver.cli import main
main()
"""

    def homeless(name):
        return Host(name, launch=lambda *rest: [sys.executable, "-c", code, *rest], cwd=model)

    files = set(model.iterdir())
    with homeless(str(model)) as host:
        options = {"max_tokens": 3, "response_format": {"type": "regex", "pattern": "abc+"}}
        assert host.ask("chat", messages=[user("Hi")], options=options).type == "done"
    with homeless("owner/model") as host:
        assert "set HF_HOME" in host.ask("ready").error
    assert set(model.iterdir()) == files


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
from mlx_driver.backends.model import patches
patches.for_imports()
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
    with pytest.raises(DriverError, match="reinstall"):
        select_device(Settings())
    select_device(Settings(device="cpu"))
