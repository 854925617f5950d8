"""Lays rollouts out in packs, each of which is one forward pass.

The rollouts of a question are sorted by their tokens. Each then adds only what follows the tokens that it shares
with the one before: the images, the question, and any opening words or steps. Together they form a prefix tree.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from hf_bis.modeling.backbones.families import Family
from hf_bis.modeling.prompts import EncodedGroup, Head


@dataclass(frozen=True, eq=False)
class Branch:
    """One rollout in a pack.

    Attributes:
        group: The position of its question among those that were packed.
        rollout: Its position in that question's group.
        head: The question's template tokens.
        ids: All of its tokens, shape (tokens,).
        markers: The positions of its steps' markers in `ids`.
        shared: How many leading tokens the branch before it has already computed.
    """

    group: int
    rollout: int
    head: Head
    ids: np.ndarray
    markers: np.ndarray
    shared: int


@dataclass(frozen=True, eq=False)
class Pack:
    """The input of one forward pass.

    Attributes:
        branches: The rollouts. If the first shares tokens, it shares them with the last of the pack before.
        image_inputs: The processor's image tensors for the branches that share nothing, in their order.
        continues: Whether the next pack needs this one's last branch.
    """

    branches: list[Branch]
    image_inputs: dict[str, torch.Tensor]
    continues: bool = False

    @property
    def num_tokens(self) -> int:
        """How many tokens the pass computes, not counting padding."""
        return sum(len(branch.ids) - branch.shared for branch in self.branches)


def make_packs(
    groups: Iterable[EncodedGroup], family: Family | None, token_budget: int, *, carry: bool = False
) -> Iterator[Pack]:
    """Fill packs with whole rollouts, reading `groups` only as far as needed. Rollouts without steps are left out.

    Args:
        groups: The questions.
        family: How the backbone packs. None makes padded batches of one question's rollouts, which share nothing.
        token_budget: The most tokens in a pack, unless one rollout alone needs more.
        carry: Let a question run on into the next pack, which inference can do. Otherwise a question that does not
            fit starts a new pack, and one larger than the budget repeats its prefix.
    """
    branches: list[Branch] = []
    images: list[dict[str, torch.Tensor]] = []
    used = 0
    for number, group in enumerate(groups):
        tree = _branches(number, group, share=family is not None)
        size = sum(len(branch.ids) - branch.shared for branch in tree)
        for position, branch in enumerate(tree):
            cost = len(branch.ids) - branch.shared if family else max(len(each.ids) for each in tree)
            full = cost > 0 and used + (cost if carry or position else size) > token_budget
            if branches and (full or (family is None and not position)):
                yield Pack(branches, join_images(images, family), continues=carry and branch.shared > 0)
                branches, images, used = [], [], 0
                if branch.shared and not carry:
                    branch, cost = replace(branch, shared=0), len(branch.ids)
            if not branch.shared:
                images.append(group.image_inputs)
            branches.append(branch)
            used += cost
    if branches:
        yield Pack(branches, join_images(images, family))


def join_images(inputs: list[dict[str, torch.Tensor]], family: Family | None) -> dict[str, torch.Tensor]:
    """The image tensors of several questions as those of one batch."""
    inputs = [each for each in inputs if each]
    if len(inputs) < 2:
        return inputs[0] if inputs else {}
    axis = family.image_axis if family else 0
    return {name: torch.cat([each[name] for each in inputs], dim=axis) for name in inputs[0]}


def _branches(number: int, group: EncodedGroup, *, share: bool) -> list[Branch]:
    rollouts = group.rollouts
    order = [index for index, rollout in enumerate(rollouts) if len(rollout.markers)]
    # Any lexicographic order puts the rollouts with the longest common start side by side.
    order.sort(key=lambda index: rollouts[index].ids.tobytes())
    branches: list[Branch] = []
    for index in order:
        ids = rollouts[index].ids
        shared = _common_length(branches[-1].ids, ids) if share and branches else 0
        branches.append(Branch(number, index, group.head, ids, rollouts[index].markers, shared))
    return branches


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
