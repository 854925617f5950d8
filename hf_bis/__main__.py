"""`python -m hf_bis`, which `torchrun` and `accelerate launch` can start."""

from hf_bis.cli.main import main

if __name__ == "__main__":
    main()
