"""`python -m itm`, which is also how `torchrun -m itm` starts each process."""

from itm.cli import main

main(prog_name="itm")
