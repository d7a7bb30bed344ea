"""All that an evaluation needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ..._chat import Chat
from ..._counters import Counted
from ..cases import Context
from ..prediction import Prediction
from ..runner import Runner

TEMPERATURE, MIN_P = 0.8, 0.05  # llama-server's defaults
TIMED_STEPS = 21
# {bytes_resident, times: [{tokens, ms_per_token}], prefill: {tokens, ms_per_token}}, and where the
# prefill is only a chunk, the whole context's seconds as `wait` and `wait_restarted`
Times = dict[str, Any]


class Host(ExitStack, ABC):
    """What it holds for a whole evaluation is freed on leaving its `with` block."""

    name: str
    model: str
    cache_type: str
    threads: int | None
    chat: Chat
    limit: int  # the most tokens that the model's context holds
    takes_beside = False
    packs = True  # whether auto can pack its cache

    @abstractmethod
    def opened(self, runners: list[Runner]) -> AbstractContextManager[None]:
        """Sets the attributes above, and refuses a runner that cannot work. The chat works in this
        block and in those of `running`."""

    def prepare(self, contexts: list[Context]) -> str | None:
        """Returns all that results depend on besides their case, or None if they cannot be kept."""
        return None

    @abstractmethod
    def running(self, runner: Runner, contexts: list[Context]) -> AbstractContextManager[None]:
        """The next calls work in this block, on those contexts."""

    @abstractmethod
    def load(self, context: Context) -> None:
        """Makes this the context, as the runner reads it."""

    @abstractmethod
    def begin(self, question: list[int]) -> None:
        """Goes back to the context, and reads the question as part of the prompt."""

    @abstractmethod
    def predict(self, fed: list[int], first: int, free: int, top: int) -> Iterator[Prediction]:
        """After `begin`, takes a decode step for each token, and then for up to `free` of its own
        likeliest. Tells the `top` tokens after each step from number `first` on."""

    @abstractmethod
    def sample(self, fed: list[int], count: int, seed: int) -> list[int]:
        """Likewise, but it draws that many tokens, none of which ends the reply."""

    @abstractmethod
    def counters(self) -> Counted:
        """Empty for stock."""

    @abstractmethod
    def time(self, runner: Runner, context: Context) -> Times:
        """Outside `running`."""

    def command(self, policy: str) -> str:
        """What a user types to run the model under a policy."""
        return f"kvskim.enable(model, {policy!r})"
