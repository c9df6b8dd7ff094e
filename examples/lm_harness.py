"""lm-evaluation-harness's own command line, with the driver as the model `mlx-driver`.

pip install lm-eval
python examples/lm_harness.py --model mlx-driver --model_args model=MODEL --tasks arc_easy
"""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from mlx_driver import load

AT_ONCE = 16  # Requests in flight. The driver batches them, and computes what they share once.


@register_model("mlx-driver")
class Driver(LM):
    def __init__(self, model, batch_size=None, max_batch_size=None, device=None, **flags):
        super().__init__()
        self.model = load(model, **flags)
        described = self.model.capabilities()
        self.length = described["features"]["model_max_length"]
        # What a text with no context follows: the BOS that prompts get, or else the end of a text.
        self.start = self.model.tokenize("") or [described["special_tokens"]["eod"]["id"]]

    def each(self, function, items):
        with ThreadPoolExecutor(AT_ONCE) as pool:
            return list(pool.map(function, items))

    def fitted(self, context, room):
        """The context, or as much of its end as leaves so many tokens of room."""
        ids = self.model.tokenize(context) or self.start
        kept = max(self.length - room, 1)
        return context if context and len(ids) <= kept else ids[-kept:]

    def loglikelihood(self, requests):
        choices = defaultdict(list)
        for request in requests:
            choices[request.args[0]].append(request.args[1])

        def score(context):
            room = max(len(self.model.tokenize(each)) for each in choices[context]) + 1
            scores = self.model.score(self.fitted(context, room), choices[context]).scores
            return dict(zip(choices[context], scores, strict=True))

        scored = dict(zip(choices, self.each(score, choices), strict=True))
        found = (scored[context][choice] for context, choice in (x.args for x in requests))
        return [(each.logprob, each.greedy) for each in found]

    def loglikelihood_rolling(self, requests):
        def total(request):
            ids = self.model.tokenize(request.args[0])
            ids = ids if ids[:1] == self.start else self.start + ids
            logprob = 0.0
            for at in range(1, len(ids), self.length - 1):
                stop = min(at + self.length - 1, len(ids))
                before = ids[max(stop - self.length, 0) : at]
                logprob += self.model.score(before, [ids[at:stop]]).scores[0].logprob
            return logprob

        return self.each(total, requests)

    def generate_until(self, requests):
        def reply(request):
            context, asked = request.args
            count = asked.get("max_gen_toks", 256)
            return self.model.complete(
                self.fitted(context, count),
                max_tokens=count,
                stop=asked.get("until", []),
                temperature=asked.get("temperature", 0) if asked.get("do_sample", True) else 0,
                verbatim=True,
            ).text

        return self.each(reply, requests)


if __name__ == "__main__":
    cli_evaluate()
