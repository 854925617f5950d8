"""Builds Math-Shepherd as rollout rows. Its labels are hard, and rows that do not parse are counted and left out."""

from command_line import parse

from hf_bis import select

if __name__ == "__main__":
    options = parse(__doc__, "peiyi9979/Math-Shepherd")
    everything = select(options.source, 1.0, revision=options.revision, columns={"source": "task"}, on_invalid="skip")
    everything.write(options.output / "math_shepherd.parquet")
    print(everything.summary)
    if options.push_to_hub:
        everything.push_to_hub(options.push_to_hub, "default", private=options.private)
