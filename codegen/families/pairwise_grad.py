"""The pairwise_grad family's variant."""

from codegen.families import pairwise


class Composed(pairwise.Composed):
    op = "pairwise_grad"
    needs = pairwise.PRODUCTS


KINDS = {"composed": Composed}
