"""A frozen backbone's hidden state at every step, computed once and kept on disk."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hf_bis.data.problems import Problem
from hf_bis.io.atomic import write_json
from hf_bis.modeling.model import ProcessRewardModel

_SAVE_EVERY = 32


def step_features(
    problems: Sequence[Problem], load_model: Callable[[], ProcessRewardModel], folder: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Compute what `folder` does not hold yet.

    Returns:
        The hidden states, shape (steps, hidden size), NaN past the length limit; and for each candidate the tokens
        that it shares with its problem's other candidates and those of its own, shape (candidates, 2).
    """
    step_starts = np.cumsum([0, *(sum(map(len, each.steps)) for each in problems)])
    candidate_starts = np.cumsum([0, *(len(each.steps) for each in problems)])
    paths, counter = (folder / "hidden.npy", folder / "tokens.npy"), folder / "done.json"
    done = json.loads(counter.read_bytes()) if counter.is_file() else 0
    if done < len(problems):
        model = load_model()
        folder.mkdir(parents=True, exist_ok=True)
        width = model.backbone.config.get_text_config().hidden_size
        shapes = ((int(step_starts[-1]), width), (int(candidate_starts[-1]), 2))
        for path, shape, dtype in zip(paths, shapes, (np.float32, np.int32), strict=True) if not done else ():
            np.lib.format.open_memmap(path, "w+", dtype, shape)
        with tqdm(desc="Hidden states", total=len(problems), initial=done, unit="question") as bar:
            for start in range(done, len(problems), _SAVE_EVERY):
                some = problems[start : start + _SAVE_EVERY]
                states = [states for each in model.hidden_states(some) for states in each]
                _store(paths[0], step_starts[start], np.concatenate(states))
                _store(paths[1], candidate_starts[start], np.concatenate([_token_counts(model, each) for each in some]))
                write_json(counter, start + len(some))
                bar.update(len(some))
    return np.load(paths[0], mmap_mode="r"), np.load(paths[1])


def _store(path: Path, row: int, values: np.ndarray) -> None:
    # Through a memory map, a full disk would be a crash and not an error.
    array = np.load(path, mmap_mode="r")
    with path.open("r+b") as file:
        file.seek(array.offset + int(row) * array.strides[0])
        file.write(values.astype(array.dtype).tobytes())


def _token_counts(model: ProcessRewardModel, problem: Problem) -> np.ndarray:
    prefix, *rollouts = model.prompt_format.encode(
        problem.whole_question, [[], *problem.steps], problem.images
    ).rollouts
    return np.array([[len(prefix.ids), len(each.ids) - len(prefix.ids)] for each in rollouts])
