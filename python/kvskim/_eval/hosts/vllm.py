"""`vllm serve`, with a process for each runner.

vLLM caches whole blocks and reads the rest of a prompt as prefill, so a reply is forced by a logits
processor. Its tokenizer's endpoint cannot keep users' text from becoming control tokens, so the
tokenizer is loaded here.
"""

import os
import shlex
import signal
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ..._counters import Counted
from ..._errors import UsageError
from ..._servers.process import Server, option_value, scratch_folder
from ..._transformers.chat import TokenizerChat, type_name
from ..._vllm.policies import check_policy
from ..cases import Context
from ..prediction import PROSE_TOP, Prediction
from ..runner import Runner
from .host import MIN_P, TEMPERATURE, TIMED_STEPS, Host, Times

# A model's own generation settings would otherwise apply.
_PLAIN = {"temperature": 0, "top_k": -1, "top_p": 1, "repetition_penalty": 1, "ignore_eos": True}


class VllmHost(Host):
    name = "vllm"
    threads = None
    packs = False
    chat: TokenizerChat

    def __init__(self, options: Namespace) -> None:
        super().__init__()
        if options.beside or options.cache_type or options.threads:
            raise UsageError("--beside, --cache-type and -t are for llama-server")
        self._words: list[str] = options.server
        self._present = self.enter_context(ExitStack())
        self._policy: str | None = None
        self._timed = not options.no_timing
        self._times: dict[Runner, Times] = {}

    def command(self, policy: str) -> str:
        return f"KVSKIM_POLICY={shlex.quote(policy)} {shlex.join(self._words)}"

    def _use(self, runner: Runner) -> None:
        """A server takes long to start, so it stays until another policy needs its memory."""
        policy = "" if runner.is_stock else runner.policy.text
        if policy == self._policy:
            return
        self._present.close()
        self._server = server = Server(self._present.enter_context(scratch_folder()))
        words = [*self._words, "--uds", server.address, "--max-logprobs", str(PROSE_TOP)]
        words += ["--enable-prefix-caching", "--logits-processors", "kvskim._vllm.forcing:Forcing"]
        # The mode for developers has the endpoint that reads the counters.
        ours = {"KVSKIM_POLICY": policy, "VLLM_API_KEY": server.key, "VLLM_SERVER_DEV_MODE": "1"}
        self._present.enter_context(server.started(words, os.environ | ours))
        self._present.callback(server.stop, signal.SIGTERM)
        self._policy = policy

    @contextmanager
    def opened(self, runners: list[Runner]) -> Iterator[None]:
        for runner in runners:
            check_policy(runner.policy, "-p")
        self._use(Runner.reference())
        served = self._server.call("/v1/models")["data"][0]
        self.model, self.limit = served["id"], served["max_model_len"]
        source = option_value(self._words, "--tokenizer") or served["root"]
        settings = {
            "revision": option_value(self._words, "--revision"),
            "trust_remote_code": "--trust-remote-code" in self._words,
        }
        self.chat = TokenizerChat(AutoTokenizer.from_pretrained(source, **settings), "\nAnswer:")
        dtype = option_value(self._words, "--dtype") or "auto"
        if dtype == "auto":
            dtype = str(AutoConfig.from_pretrained(served["root"], **settings).dtype)
        self.cache_type = type_name(dtype)
        self.limit -= 1  # a forced reply ends with a token that is not used
        yield

    def prepare(self, contexts: list[Context]) -> None:
        self._first = contexts[0]

    @contextmanager
    def running(self, runner: Runner, contexts: list[Context]) -> Iterator[None]:
        self._use(runner)
        if self._timed:  # now, to spare another start
            self._times[runner] = self.time(runner, self._first)
        yield

    def _complete(self, prompt: list[int], forced: list[int], free: int, **options: Any) -> Any:
        body = {"model": self.model, "prompt": prompt, "max_tokens": len(forced) + free}
        body["vllm_xargs"] = {"kvskim_forced": forced, "kvskim_start": len(prompt)}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True} | _PLAIN | options
        return self._server.call("/v1/completions", body)["choices"][0]

    def load(self, context: Context) -> None:
        self._context = context.tokens
        self._complete(context.tokens, [], 1)

    def begin(self, question: list[int]) -> None:
        self._prompt = self._context + question

    def predict(self, fed: list[int], first: int, free: int, top: int) -> Iterator[Prediction]:
        told = self._complete(self._prompt, fed, 1 + free, logprobs=top)["logprobs"]
        for i in range(first + 1, len(told["top_logprobs"])):
            ranked = sorted(told["top_logprobs"][i].items(), key=lambda own: -own[1])[:top]
            logs = {int(name.removeprefix("token_id:")): log for name, log in ranked}
            following = told["token_logprobs"][i] if i < len(fed) else None
            yield Prediction(logs, next(iter(logs)) in self.chat.ends, following)

    def sample(self, fed: list[int], count: int, seed: int) -> list[int]:
        drawing = {"temperature": TEMPERATURE, "min_p": MIN_P, "seed": seed}
        bias = {str(token): -100 for token in self.chat.ends}
        made = self._complete(self._prompt, fed, count, logit_bias=bias, **drawing)["token_ids"]
        return list(made[len(fed) :])

    def counters(self) -> Counted:
        if not self._policy:
            return {}
        asked = self._server.call("/collective_rpc", {"method": "kvskim_counters"})
        ranks = [counted for _, counted in asked["results"]]
        fallbacks = sum((Counter(own.pop("fallbacks")) for own in ranks), Counter[str]())
        return {name: sum(own[name] for own in ranks) for name in ranks[0]} | {
            "fallbacks": fallbacks
        }

    def time(self, runner: Runner, context: Context) -> Times:
        """A salt keeps the first request from the prefix cache. The next two differ in steps."""
        if runner in self._times:
            return self._times[runner]
        self._use(runner)
        tokens, salt, ms = context.tokens, os.urandom(16).hex(), []
        for steps in (0, 0, TIMED_STEPS):
            start = time.perf_counter()
            self._complete(tokens, [], 1 + steps, cache_salt=salt)
            ms.append(1e3 * (time.perf_counter() - start))
        return {
            "bytes_resident": None,  # vLLM takes all its blocks as it starts
            "times": [{"tokens": len(tokens), "ms_per_token": (ms[2] - ms[1]) / TIMED_STEPS}],
            "prefill": {"tokens": len(tokens), "ms_per_token": ms[0] / len(tokens)},
        }
