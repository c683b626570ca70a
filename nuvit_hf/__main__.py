"""`python -m nuvit_hf`, which is how torchrun and accelerate start the `nuvit` command."""

from nuvit_hf.cli.main import main

main()
