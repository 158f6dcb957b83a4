"""Times onnxd's tokenizers beside `tokenizers`, on one thread, in alternating rounds."""

import time

from tests.models.hub_tokenizers import REPOSITORIES, download
from tests.support.tokenizer import ask, encoding, load_reference

SENTENCE = "The quick brown fox jumps over the lazy dog, and then it tokenizes 42 more sentences."
ROUNDS = 3
REPEATS = 2000


def main() -> None:
    print("| Tokenizer | Load, ms | `tokenizers` | Memory, MB | A sentence, µs | `tokenizers` |")
    print("|---|---|---|---|---|---|")
    for repository in REPOSITORIES.values():
        file = download(repository, "tokenizer.json")
        rounds = []
        for _ in range(ROUNDS):
            loaded, encoded = ask(file, [encoding(SENTENCE, repeat=REPEATS)])
            start = time.thread_time_ns()
            reference = load_reference(file)
            reference.no_truncation()
            ready = time.thread_time_ns()
            for _ in range(REPEATS):
                reference.encode(SENTENCE)
            rounds.append(
                [
                    loaded["nanoseconds"] / 1e6,
                    (ready - start) / 1e6,
                    loaded["bytes"] / 1e6,
                    encoded["nanoseconds"] / REPEATS / 1e3,
                    (time.thread_time_ns() - ready) / REPEATS / 1e3,
                ]
            )
            del reference
        best = (f"{min(column):.1f}" for column in zip(*rounds, strict=True))
        print("|", " | ".join([repository, *best]), "|")


if __name__ == "__main__":
    main()
