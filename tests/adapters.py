"""LoRA adapters with random weights, in mlx-lm's format."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

PARAMETERS = {"rank": 4, "scale": 2.0, "dropout": 0.5}


def write_adapter(model, folder, seed=0):
    network, _ = load_model(model)
    linear_to_lora_layers(network, 2, PARAMETERS)
    mx.random.seed(seed)
    weights = {
        name: 0.05 * mx.random.normal(array.shape)
        for name, array in tree_flatten(network.parameters())
        if "lora_" in name
    }
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"num_layers": 2, "lora_parameters": PARAMETERS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
