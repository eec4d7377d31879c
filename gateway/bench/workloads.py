"""The shapes of traffic that Baton is measured on."""

import random
from dataclasses import dataclass

# Common nouns that are one token each in most vocabularies, so that a count of words is a count of tokens.
WORDS = [
    "apple",
    "table",
    "chair",
    "horse",
    "bread",
    "candle",
    "mirror",
    "pocket",
    "valley",
    "ocean",
    "castle",
    "farmer",
    "teacher",
    "village",
    "morning",
    "evening",
    "cloud",
    "flower",
    "button",
    "ladder",
    "basket",
    "corner",
    "kitchen",
    "desert",
    "ticket",
]

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    """A kind of load: its prompts, its answers and its clients."""

    clients: int  # each sends its next request when its last has ended
    requests: int
    shared_words: int  # in a system prompt that all requests have
    own_words: int
    max_tokens: int

    def chats(self, seed: int) -> list[Messages]:
        rng = random.Random(seed)

        def words(count: int) -> str:
            return " ".join(rng.choices(WORDS, k=count))

        system = [{"role": "system", "content": words(self.shared_words)}] if self.shared_words else []
        asks = [f"{words(self.own_words)}\nWrite a very long story." for _ in range(self.requests)]
        return [[*system, {"role": "user", "content": ask}] for ask in asks]


WORKLOADS = {
    "single": Workload(clients=1, requests=4, shared_words=0, own_words=32, max_tokens=128),
    "batch": Workload(clients=16, requests=32, shared_words=0, own_words=200, max_tokens=128),
    "agent": Workload(clients=8, requests=32, shared_words=1500, own_words=32, max_tokens=32),
    "relay": Workload(clients=128, requests=1024, shared_words=0, own_words=200, max_tokens=100),
}
SAMPLING = {"temperature": 0.8, "top_p": 0.95}
