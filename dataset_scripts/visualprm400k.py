"""Builds VisualPRM400K's BIS subsets at every fraction in the paper, one config each."""

from command_line import parse

from hf_bis import load_rollouts, select

FRACTIONS = (0.05, 0.10, 0.15, 0.25, 0.35, 0.50)

if __name__ == "__main__":
    options = parse(__doc__, "OpenGVLab/VisualPRM400K-v1.1-Raw", "650e4b2f2af9754643f91f3eb44e56c373127c80")
    rollouts = load_rollouts(options.source, revision=options.revision)
    for fraction in FRACTIONS:
        selection = select(rollouts, fraction)
        selection.write(options.output / f"{selection.name}.parquet")
        print(selection)
        if options.push_to_hub:
            selection.push_to_hub(options.push_to_hub, private=options.private, embed_images=options.embed_images)
