"""The ways in which an evaluation runs the model."""

from dataclasses import dataclass, field

from .._policy import Policy, describe
from .._scorer import Scorer


@dataclass(frozen=True)
class Runner:
    name: str
    policy: Policy
    # For exact attention over one of llama.cpp's own caches. The type in use makes it a control.
    cache_type: str | None = None
    scorer: Scorer | None = field(default=None, hash=False)
    is_reference: bool = False  # dense as a policy is run again, apart from the reference

    @classmethod
    def of(cls, text: str) -> "Runner":
        policy = describe(text)
        return cls(policy.text, policy)

    @classmethod
    def reference(cls) -> "Runner":
        return cls("dense", describe("dense"), is_reference=True)

    @classmethod
    def stock(cls) -> "Runner":
        return cls("stock", describe("dense"))

    @classmethod
    def cache(cls, cache_type: str) -> "Runner":
        return cls(f"{cache_type} cache", describe("dense"), cache_type)

    @property
    def is_stock(self) -> bool:
        return self.name == "stock"

    @property
    def is_lossy(self) -> bool:
        return self.policy.lossy or self.cache_type is not None
