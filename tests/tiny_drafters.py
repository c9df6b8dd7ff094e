"""Tiny checkpoints of mlx-vlm's drafters, some agreeing with their target, and stock's drafts.

They are for the targets of tiny_vision.py, or any other of those sizes.
"""

import json

import mlx.core as mx
import numpy as np
from mlx_vlm import utils as vlm
from mlx_vlm.generate.ar import generate_step
from mlx_vlm.speculative import eagle3
from mlx_vlm.speculative.drafters import load_drafter

from tests import tiny_models, tiny_vision
from tests.tiny_vision import RECURRENT, TEXT, VIDEO
from tests.unpatched import unpatched

BLOCK = 3
_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
_OWN_TOKENS = np.arange(VIDEO)[tiny_models.PRINTABLE]  # EAGLE-3's own vocabulary.


def _config(kind, changes):
    layer = TEXT | {"num_hidden_layers": 1} | changes
    taps = {"mask_token_id": 0, "target_layer_ids": [0, 1]}
    flash = layer | {"model_type": "qwen3", "block_size": 4, "dflash_config": taps}
    mixed = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    mixed |= {"sliding_window": 12}
    selecting = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8}
    gemma = layer | mixed | {"model_type": "gemma4_text", "global_head_dim": 16}
    return {
        "dflash": flash | mixed,
        "dspark": flash | {"dflash_config": taps | {"projector_type": "dspark"}, "markov_rank": 8},
        "dflash2": flash
        | {"architectures": ["DFlash2DraftModel"]}
        | {"dflash_config": taps | selecting | {"selector_top_k": 4}},
        "mtp": {
            "model_type": "qwen3_5_mtp",
            "text_config": layer | RECURRENT | {"model_type": "qwen3_5_text"},
            "tie_word_embeddings": False,
        },
        "eagle3": {
            "model_type": "eagle3",
            "transformer_layer_config": layer,
            "draft_vocab_size": len(_OWN_TOKENS),
            "eagle_aux_hidden_state_layer_ids": [1, 2, 2],
            "capture_layer_ids": [0, 1, 2],
        },
        "assistant": {
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": 64,
            "tie_word_embeddings": False,
            "text_config": gemma | {"hidden_size_per_layer_input": 0},
        },
    }[kind]


def _edit(folder, change):
    weights = dict(mx.load(path := str(folder / "model.safetensors")))
    mx.eval(weights)
    mx.save_safetensors(path, weights | change(weights), {"format": "mlx"})
    return folder


def build(kind, folder, **changes):
    """With random weights."""
    tiny_vision.save(folder, _config(kind, changes), {})
    shifts = {"d2t": mx.array(_OWN_TOKENS - np.arange(len(_OWN_TOKENS)), mx.int32)}
    return _edit(folder, lambda _: shifts) if kind == "eagle3" else folder


def damp(folder):
    """Let the next token depend mostly on the last, and only a little on the text before it."""
    return _edit(folder, lambda old: {n: x * 0.03 for n, x in old.items() if n.endswith(_OUTPUTS)})


def agreeing_mtp(folder):
    """For a damped target. It passes the token's embedding on, so it is right most of the time."""
    passing = {"fc.weight": mx.concatenate([mx.eye(64), mx.eye(64) * 0.03], axis=1)}
    return _edit(damp(build("mtp", folder)), lambda _: passing)


def ship(head, target):
    """Put an MTP drafter into the target's own checkpoint, as Qwen3.5 has it."""
    weights = {f"mtp.{name}": x for name, x in mx.load(str(head / "model.safetensors")).items()}
    config = json.loads((target / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (target / "config.json").write_text(json.dumps(config))
    return _edit(target, lambda _: weights)


def _generate(target, drafter, kind, ids, count):
    # This shortcut checks a draft against the drafter's own vocabulary only.
    eagle3._eagle3_verify_target_hot = lambda *_: None
    network = vlm.load_model(target)
    options = {"draft_model": drafter, "draft_kind": kind, "draft_block_size": BLOCK}
    steps = generate_step(
        mx.array([ids]),
        network,
        None,
        None,
        max_tokens=count,
        temperature=0,
        prefill_step_size=None,  # In chunks, it would show an MTP drafter only the last token.
        **options if drafter else {},
    )
    return [token for token, _ in steps]


def _wrap(owner, name, wrapper):
    inner = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(inner, *arguments, **options))


@unpatched
def stock(target, folder, ids, count):
    """Stock mlx-vlm's greedy tokens, and each of its drafts."""
    (drafter, kind), drafts = load_drafter(str(folder)), []

    def noting(inner, *arguments, **options):
        drafts.append((draft := inner(*arguments, **options))[0].tolist())
        return draft

    _wrap(drafter, "draft_block", noting)
    drafter.draft_block_greedy = drafter.draft_block
    return _generate(target, drafter, kind, ids, count), drafts


@unpatched
def fit(target, folder, ids, count):
    """Solve for a drafter's last layer, so that stock mlx-vlm's drafts of one reply are all right.

    The fit is exact and fragile: it holds only for the very hidden states and caches of that run.
    """
    reply = _generate(target, None, None, ids, count + BLOCK + BLOCK)
    (drafter, kind), inputs, residuals, wanted = load_drafter(str(folder)), [], [], []
    drafted = iter([token for at, token in enumerate(reply) if at % BLOCK])
    columns = _OWN_TOKENS if kind == "eagle3" else np.arange(VIDEO + 1)

    def knowing(_, x):
        wanted.extend(next(drafted) for _ in x[0])
        return mx.array(np.equal.outer(wanted[-x.shape[1] :], columns)[None], mx.float32)

    def noting(into, skipped):
        return lambda inner, x: (into.extend(np.array(x[0, skipped:])), inner(x))[1]

    if kind == "dflash":  # It shares the target's head, so its last feed-forward layer is fitted.
        name, mlp = "layers.1.mlp.down_proj.weight", drafter.layers[-1].mlp
        mlp.down_proj.weight *= 0
        _wrap(mlp, "down_proj", noting(inputs, 1))
        _wrap(drafter, "norm", noting(residuals, 1))
        _wrap(drafter, "_logits", knowing)
        drafter.draft_block_greedy = drafter.draft_block
    else:
        name = "lm_head.weight"
        _wrap(drafter, "lm_head", knowing)
        _wrap(drafter, "lm_head", noting(inputs, 0))
    _generate(target, drafter, kind, ids, count)
    goals = 10 * np.equal.outer(wanted, columns)
    if residuals:
        head = np.array(vlm.load_model(target).language_model.lm_head.weight)
        head[:, 0] = 0.1  # In tiny_models.py, this channel keeps unprintable tokens down.
        goals = 10 * head[wanted] - np.array(residuals)
    solved = np.linalg.lstsq(np.array(inputs, np.float64), goals, rcond=None)[0]
    _edit(folder, lambda _: {name: mx.array(solved.T.astype(np.float32))})
