"""The plain way to curate: `json.loads` on each line, a stable sort per file, mmprm records out.

Usage: python plain_select.py FOLDER FRACTION OUTPUT
"""

import json
import sys
from pathlib import Path


def plain_bis(scores: list[float], alpha: float = 0.05) -> float:
    """The score of one rollout, as a user would write it."""
    positive = [score for score in scores if score > 0]
    share = len(positive) / len(scores)
    return (share * (1 - share) + alpha) * (sum(positive) / len(positive) if positive else 1.0)


def plain_select(folder: Path, fraction: float, output: Path) -> None:
    """Write the best rollouts of each file."""
    with output.open("w", encoding="utf-8") as out:
        for path in sorted(folder.glob("*.jsonl")):
            with path.open(encoding="utf-8") as file:
                lines = list(file)
            worth = [plain_bis([step["score"] for step in json.loads(line)["steps_with_score"]]) for line in lines]
            best = sorted(range(len(lines)), key=lambda index: -worth[index])[: max(int(fraction * len(lines)), 1)]
            for row in (json.loads(lines[index]) for index in sorted(best)):
                steps = row["steps_with_score"]
                process = "\n\n".join(step["step"].strip() + "<prm>" for step in steps)
                question = (row.get("question_orig") or row["question"]).strip()
                turns = [
                    {"from": "human", "value": f"Question: {question}\nProcess: {process}"},
                    {"from": "gpt", "value": [float(step["score"] > 0) for step in steps]},
                ]
                out.write(json.dumps({"image": row["image"], "conversations": turns}, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    plain_select(Path(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]))
