"""Answers a question from a folder of Markdown, and says where the answer stands.

One model embeds the passages, another reranks the nearest, and a third searches them with a tool.
"""

import re
import sys
from pathlib import Path

import numpy as np

from mlx_driver import load

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "docs")
question = sys.argv[2] if len(sys.argv) > 2 else "How many threads do the CPU kernels use?"
writer = sys.argv[3] if len(sys.argv) > 3 else "HuggingFaceTB/SmolLM2-360M-Instruct"

passages: list[tuple[str, str]] = []  # Each paragraph's place, and its text under its heading.
for path in sorted(folder.rglob("*.md")):
    text, heading = path.read_text(encoding="utf-8-sig", errors="replace"), path.stem
    for paragraph in re.finditer(r"(?:.*\S.*\n?)+", text):
        if title := re.match(r"#+ (.*)\n?", paragraph[0]):
            heading = title[1]
        if body := paragraph[0][title.end() if title else 0 :].strip():
            line = text.count("\n", 0, paragraph.start()) + 1
            passages.append((f"{path}:{line}", f"{heading}: {body}"))
if not passages:
    sys.exit(f"{folder} holds no Markdown")

with (
    load("sentence-transformers/all-MiniLM-L6-v2") as embedder,
    load("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker,
    load(writer) as model,
):
    texts = [text for _, text in passages]
    index = np.array(embedder.embed(texts, prompt_name="document", truncate=True).embeddings)
    sources = []

    def search(query: str) -> str:
        """Find the passage of the documents that best answers a query."""
        # A small model writes poor queries, so the user's own words count too.
        vectors = embedder.embed([query, question], prompt_name="query", truncate=True).embeddings
        nearest = np.argsort(-(index @ np.sum(vectors, axis=0)))[:20]
        scores = reranker.rerank(question, [texts[n] for n in nearest], truncate=True).scores
        place, text = passages[nearest[np.argmax(scores)]]
        sources.append(place)
        return text

    run = model.run_tools(
        question,
        tools=[search],
        # A model this small has to be made to use its tool, and then to stop.
        tool_choice="required",
        parallel_tool_calls=False,
        max_steps=2,
        max_tokens=200,
        temperature=0,
    )
    print(run.text.strip(), *(f"Source: {place}" for place in sources), sep="\n")
