"""Lays rollouts out in packs, each of which is one forward pass.

The rollouts of a question are sorted by their tokens. Each then adds only what follows the tokens that it shares
with the one before: the images, the question, and any opening words or steps. Together they form a prefix tree.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hf_bis.modeling.backbones.families import Family
from hf_bis.modeling.prompts import EncodedGroup, Prefix

# Attention gathers each branch's keys, shared ones too. Up to this many budgets, they take less room than the MLP.
_GATHERED_BUDGETS = 16


@dataclass(frozen=True, eq=False)
class Branch:
    """One rollout in a pack.

    Attributes:
        group: The number of its question.
        rollout: Its position in that question's group.
        prefix: The question's prefix.
        ids: All of its tokens, shape (tokens,).
        markers: The positions of its steps' markers in `ids`.
        shared: How many leading tokens are computed already.
        cached: Whether an earlier pass computed those, and not the branch before this one.
    """

    group: int
    rollout: int
    prefix: Prefix
    ids: np.ndarray
    markers: np.ndarray
    shared: int = 0
    cached: bool = False

    @cached_property
    def path(self) -> np.ndarray:
        """`ids`, made equal only where the outputs are."""
        path = 2 * self.ids
        # Where the marker is ordinary text, a token that no step ends in has no score.
        path[self.markers] += 1
        # Two questions may have the same tokens and other pictures.
        path[0] += self.group << 32
        return path

    @property
    def new_tokens(self) -> int:
        """How many tokens it adds."""
        return len(self.ids) - self.shared


@dataclass(frozen=True, eq=False)
class Pack:
    """The input of one forward pass.

    Attributes:
        branches: The rollouts.
        continues: Whether the next pack needs this one's last branch.
    """

    branches: list[Branch]
    continues: bool = False

    @property
    def num_tokens(self) -> int:
        """How many tokens the pass computes, not counting padding."""
        return sum(branch.new_tokens for branch in self.branches)

    @property
    def attended_tokens(self) -> int:
        """How many keys attention gathers."""
        return sum(len(branch.ids) for branch in self.branches if branch.new_tokens)

    @property
    def prefixes_with_images(self) -> list[Prefix]:
        """The prefixes whose images the pass computes, in order."""
        return [branch.prefix for branch in self.branches if branch.prefix.image_inputs and not branch.shared]

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Values with one row per step, as one array per branch."""
        return np.split(values, np.cumsum([len(branch.markers) for branch in self.branches])[:-1])


def make_packs(
    groups: Iterable[EncodedGroup], family: Family, token_budget: int, *, carry: bool = False
) -> Iterator[Pack]:
    """Fill packs with whole rollouts, reading `groups` only as far as needed. Rollouts without steps are left out.

    Args:
        groups: The questions, which are numbered from 0.
        family: How the backbone runs. Unless it packs, these are padded batches of one question's rollouts.
        token_budget: The most tokens in a pack, unless one rollout alone needs more.
        carry: Let a question run on into the next pack, which inference can do. Otherwise a question that does not
            fit starts a new pack, and one larger than the budget repeats its prefix.
    """
    questions = (branches_of(number, group) for number, group in enumerate(groups))
    if family.sharing == "packed":
        yield from tree_packs(questions, token_budget, carry=carry)
        return
    for branches in questions:
        yield from padded_batches(branches, 0 if family.sharing == "alone" else token_budget)


def tree_packs(
    questions: Iterable[Iterable[Branch]],
    token_budget: int,
    *,
    carry: bool,
    cached_tokens: Callable[[np.ndarray], int] | None = None,
) -> Iterator[Pack]:
    """`make_packs` for a backbone that packs. `cached_tokens` says how much of a `Branch.path` a cache holds."""
    branches: list[Branch] = []
    used = attended = 0
    for question in questions:
        tree = _sharing(question, cached_tokens)
        size = sum(branch.new_tokens for branch in tree)
        for position, branch in enumerate(tree):
            too_many = used + (branch.new_tokens if carry or position else size) > token_budget
            too_wide = attended + len(branch.ids) > _GATHERED_BUDGETS * token_budget
            if branches and branch.new_tokens and (too_many or too_wide):
                continues = carry and branch.shared > 0
                yield Pack(branches, continues)
                branches, used, attended = [], 0, 0
                branch = replace(branch, cached=True) if continues else replace(branch, shared=0)
            branches.append(branch)
            used, attended = used + branch.new_tokens, attended + (len(branch.ids) if branch.new_tokens else 0)
    if branches:
        yield Pack(branches)


def branches_of(number: int, group: EncodedGroup) -> list[Branch]:
    """A branch for each rollout that has a step."""
    rollouts = enumerate(group.rollouts)
    return [
        Branch(number, index, group.prefix, each.ids, each.markers) for index, each in rollouts if len(each.markers)
    ]


def padded_batches(branches: list[Branch], token_budget: int) -> Iterator[Pack]:
    """Batches of like length, longest first, that are within the budget with their padding."""
    rest = sorted(branches, key=lambda branch: -len(branch.ids))
    while rest:
        size = max(token_budget // len(rest[0].ids), 1)
        yield Pack(rest[:size])
        rest = rest[size:]


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many leading tokens are equal."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _sharing(branches: Iterable[Branch], cached_tokens: Callable[[np.ndarray], int] | None) -> list[Branch]:
    tree: list[Branch] = []
    # Any lexicographic order puts the rollouts with the longest common start side by side.
    for branch in sorted(branches, key=lambda each: each.path.tobytes()):
        before = common_length(tree[-1].path, branch.path) if tree else 0
        cached = cached_tokens(branch.path) if cached_tokens else 0
        tree.append(replace(branch, shared=max(before, cached), cached=cached > before))
    return tree
