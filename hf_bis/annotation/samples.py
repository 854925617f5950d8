"""Every sample that was drawn: on disk with its text, and in memory as a few bits."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec

from hf_bis.annotation.cases import Case, Judge, Prefix
from hf_bis.generation.policy import Completion, Finish
from hf_bis.generation.posing import key_after
from hf_bis.io.run_folder import Journal, RunFolder


class _Entry(msgspec.Struct):
    """The samples of one reply, from number `first` on. `judge` names the grader and the gold answer of `right`."""

    prefix: str
    first: int
    judge: str | None
    right: list[bool | None]
    tokens: list[int]
    finish: list[Finish]
    texts: msgspec.Raw

    def completions(self) -> list[Completion]:
        return list(map(Completion, msgspec.json.decode(self.texts), self.tokens, self.finish))


class Samples:
    """The samples of a run's prefixes.

    Attributes:
        solutions: The samples of each empty prefix, which are whole solutions, with their verdicts, by their numbers.
        spent: The `tokens`, `rollouts` and `continuations` that this call drew.
        seen: Of all samples, stored ones too: their `count` and `tokens`, and those `right`, `unanswered` or `cut_off`.
        by_source: The same for each source.
    """

    def __init__(self, folder: RunFolder, judge: Judge, seed: int) -> None:
        self.judge, self._folder, self.seed = judge, folder, seed
        self.prefixes: dict[int, Prefix] = {}
        self.solutions: dict[Prefix, dict[int, tuple[Completion, bool | None]]] = {}
        self.spent: Counter[str] = Counter()
        self.seen: Counter[str] = Counter()
        self.by_source: dict[str, Counter[str]] = defaultdict(Counter)
        self._journal: Journal | None = None

    def root(self, case: Case) -> Prefix:
        """The empty prefix, whose samples are new solutions."""
        return self.prefixes.setdefault(case.key, Prefix(case.key, case, (), 0))

    def prefixes_of(self, case: Case, steps: Sequence[str]) -> list[Prefix]:
        """The prefix that ends with each step."""
        key, found = case.key, []
        for depth, step in enumerate(steps, 1):
            key = key_after(key, step)
            found.append(self.prefixes.get(key) or self.prefixes.setdefault(key, Prefix(key, case, steps, depth)))
        return found

    def recall(self) -> None:
        """Take in what earlier runs drew from the prefixes that are known by now."""
        for entry in self._folder.journal(_Entry):
            prefix = self.prefixes.get(int(entry.prefix, 16))
            if prefix is None or prefix.drawn >> entry.first & ((1 << len(entry.right)) - 1):
                continue
            is_current = entry.judge is not None and entry.judge == self.judge.name_for(prefix.case)
            completions = entry.completions() if not (is_current and prefix.depth) else []
            entry.right = entry.right if is_current else self._verdicts(prefix, completions)
            self._take(prefix, entry, completions)

    def record(self, prefix: Prefix, first: int, completions: Sequence[Completion]) -> None:
        """Grade and store new samples. They are stored even if a user's grader raises."""
        tokens, texts = [int(each.tokens) for each in completions], [each.text for each in completions]
        finish, encoded = [each.finish for each in completions], msgspec.Raw(msgspec.json.encode(texts))
        entry = _Entry(f"{prefix.key:016x}", first, None, [None for _ in texts], tokens, finish, encoded)
        try:
            entry.right, entry.judge = self._verdicts(prefix, completions), self.judge.name_for(prefix.case)
        finally:
            self._journal = self._journal or self._folder.open_journal()
            self._journal.add(entry)
        self.spent["tokens"] += sum(tokens)
        self.spent["continuations" if prefix.depth else "rollouts"] += len(tokens)
        self._take(prefix, entry, completions)

    def close(self) -> None:
        """Close this call's file of samples."""
        if self._journal:
            self._journal.close()

    def _verdicts(self, prefix: Prefix, completions: Sequence[Completion]) -> list[bool | None]:
        steps = prefix.steps[: prefix.depth]
        return [self.judge.verdict(prefix.case, steps, each) for each in completions]

    def _take(self, prefix: Prefix, entry: _Entry, completions: Sequence[Completion]) -> None:
        mask = ((1 << len(entry.right)) - 1) << entry.first
        prefix.drawn, prefix.asked = prefix.drawn | mask, prefix.asked | mask
        prefix.right |= sum(1 << at for at, right in enumerate(entry.right, entry.first) if right)
        prefix.tokens += sum(entry.tokens)
        for seen in (self.seen, self.by_source[prefix.case.problem.source]):
            seen["count"] += len(entry.right)
            seen["tokens"] += sum(entry.tokens)
            seen["right"] += entry.right.count(True)
            seen["unanswered"] += entry.right.count(None)
            seen["cut_off"] += entry.finish.count("length")
        if not prefix.depth:
            graded = zip(completions, entry.right, strict=True)
            self.solutions.setdefault(prefix, {}).update(enumerate(graded, entry.first))
