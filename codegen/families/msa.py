"""The msa family's variant."""

from codegen.families import pairwise


class Composed(pairwise.Composed):
    op = "msa"
    needs = ("projection", "transition", *pairwise.NEEDS)


KINDS = {"composed": Composed}
