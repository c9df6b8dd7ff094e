"""Records what sentence-transformers computes for the models of tiny_encoders.py."""

import json
import sys
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

KEPT = 12  # About so many numbers of each vector, spread over it.


def asked(folder, query, documents):
    """As the model card of Qwen3-Reranker describes."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    before = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query"
        ' and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that"
        f" answer the query\n<Query>: {query}\n<Document>: "
    )
    closing = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    after = tokenizer.encode(closing, add_special_tokens=False)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    for document in documents:
        ids = tokenizer.encode(before + document, add_special_tokens=False)
        ids = ids[: tokenizer.model_max_length - len(after)] + after
        logits = model(torch.tensor([ids])).logits[0, -1]
        yield round((logits[yes] - logits[no]).item(), 5)


def results(folder, query, texts):
    if folder.name == "qwen3-reranker":
        return list(asked(folder, query, texts))
    if "reranker" in folder.name:
        model = CrossEncoder(str(folder), activation_fn=torch.nn.Identity())
        return model.predict([(query, text) for text in texts]).astype(float).round(5).tolist()
    model = SentenceTransformer(str(folder))
    vectors = [*model.encode(texts), model.encode(query, prompt_name="query")]
    return [x[:: len(x) // KEPT].astype(float).round(5).tolist() for x in vectors]


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1], "inputs.json").read_text())
    folders = sorted(filter(Path.is_dir, Path(sys.argv[1]).iterdir()))
    recorded = {folder.name: results(folder, **given) for folder in folders}
    (Path(__file__).parent / "fixtures" / "encoders.json").write_text(json.dumps(recorded) + "\n")
