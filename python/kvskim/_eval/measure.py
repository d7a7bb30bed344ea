"""The measurements, each of the host's present runner and context, and each returned as JSON."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from .._counters import since
from .cases import Case, Context
from .hosts.host import Host
from .judge import judge
from .prediction import ANSWER_TOP, PROSE_TOP, Prediction, divergence

Result = dict[str, Any]


def is_near_tie(reference: Result) -> bool:
    """Whether the runner-up was less than a nat behind at some token of dense's answer."""
    return bool(reference["margin"] < 1)


def share_repeated(reply: list[int]) -> float:
    """Of the runs of 8 tokens, those that have come before. A reply that loops has most."""
    phrases = [tuple(reply[i : i + 8]) for i in range(len(reply) - 7)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0


class _Reply:
    def __init__(self, host: Host, case: Case) -> None:
        self._chat, self._case = host.chat, case
        self.tokens: list[int] = []
        self.text = ""
        self.right: bool | None = None

    def judged(self, ended: bool) -> bool | None:
        return judge(self._case.task.rule, self._case.answers, self._case.lead, self.text, ended)

    def accept(self, prediction: Prediction) -> None:
        if not prediction.ends:
            self.tokens.append(prediction.likeliest)
            self.text = self._chat.decode(self.tokens)
        self.right = self.judged(prediction.ends or len(self.tokens) == self._case.most_tokens)


class Measure:
    """With `question_known`, a question is read as part of the prompt. Otherwise it goes through
    the policy, as a reply always does."""

    def __init__(self, host: Host, question_known: bool, exact: bool) -> None:
        self._host, self._known, self._exact = host, question_known, exact

    def _begin(self, prompt: list[int], question_tokens: int) -> list[int]:
        """Returns the tokens that are left to step through. Exact attention gives the same for a
        batch as for its steps, and sooner."""
        read = len(prompt) - 1 if self._exact else question_tokens if self._known else 0
        self._host.begin(prompt[:read])
        self._before = self._host.counters()
        return prompt[read:]

    def _work(self) -> Result | None:
        """What the steps read. Summaries and scores, made once for a prompt, do not count."""
        if not (work := since(self._before, self._host.counters())):
            return None
        work["bytes_read"] -= work["bytes_summarized"]
        names = ("bytes_read", "bytes_dense", "decode_steps", "sparse_steps", "fallbacks")
        return {name: work[name] for name in names}

    def _predict(self, case: Case, forced: list[int], free: int) -> Iterable[Prediction]:
        lead = self._begin(case.prompt, case.question_tokens)
        return self._host.predict(lead + forced, len(lead) - 1, free, ANSWER_TOP)

    def reference_case(self, case: Case) -> Result:
        """Greedy decoding, with each token's prediction, and the answer's least margin."""
        reply, predictions, margin = _Reply(self._host, case), list[Prediction](), float("inf")
        for prediction in self._predict(case, [], case.most_tokens - 1):
            # It can take more tokens to show that an answer has ended, and they are no part of it.
            if not predictions or not reply.judged(ended=True):
                margin = min(margin, prediction.margin)
            predictions.append(prediction)
            reply.accept(prediction)
            if reply.right is not None:
                break
        return {
            "answer": reply.text.rstrip("\ufffd"),
            "right": bool(reply.right),
            "margin": min(margin, 1e3),
            "predictions": [list(own.top.items()) for own in predictions],
            "work": self._work(),
        }

    def case(self, case: Case, reference: Result) -> Result:
        """Is fed all of the reference's reply, for the KL at each token, and finishes its own."""
        wanted = [dict(own) for own in reference["predictions"]]
        tokens = [next(iter(own)) for own in wanted]
        reply, kl, agrees = _Reply(self._host, case), [], True
        for own, prediction in zip(wanted, self._predict(case, tokens[:-1], 0), strict=True):
            kl.append(divergence(own, prediction.top))
            if agrees and reply.right is None:
                reply.accept(prediction)
                agrees = prediction.likeliest == next(iter(own))
        work = self._work()
        if reply.right is None:  # from the start, since those steps may have had rows evicted
            made = len(reply.tokens)
            rest = self._predict(case, list(reply.tokens), case.most_tokens - made - 1)
            for prediction in islice(rest, made, None):
                reply.accept(prediction)
                if reply.right is not None:
                    break
        answer = reply.text.rstrip("\ufffd")
        return {"answer": answer, "right": bool(reply.right), "kl": kl, "work": work}

    def prose(self, context: Context, reference: Result | None) -> Result:
        """Teacher-forced, with a number for each token. Without a reference, it is one."""
        tokens = context.continuation
        self._host.begin([])
        self._before = self._host.counters()
        made = list(islice(self._host.predict(tokens, 0, 0, PROSE_TOP), len(tokens) - 1))
        wanted = (
            [dict(own) for own in reference["predictions"]]
            if reference
            else [own.top for own in made]
        )
        pairs = list(zip(wanted, made, strict=True))
        return {
            "kl": [divergence(own, other.top) for own, other in pairs],
            "same_top": [int(next(iter(own)) == other.likeliest) for own, other in pairs],
            "loss": [
                -(own.top.get(token, min(own.top.values())) if own.fed is None else own.fed)
                for own, token in zip(made, tokens[1:], strict=True)
            ],
            "predictions": None if reference else [list(own.items()) for own in wanted],
            "work": self._work(),
        }

    def sample(self, context: Context, seed: int) -> Result:
        """A long reply, in which small errors can build up into a loop."""
        rest = self._begin(context.sample_prompt, len(context.sample_prompt) - 1)
        reply = self._host.sample(rest, context.sample_tokens, seed)
        text, repeated = self._host.chat.decode(reply), share_repeated(reply)
        return {"text": text, "tokens": len(reply), "repeated": repeated, "work": self._work()}
