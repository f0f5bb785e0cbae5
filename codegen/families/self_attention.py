"""The self_attention family's variant."""

from codegen.families import pairwise


class Composed(pairwise.Composed):
    op = "self_attention"
    needs = ("attention", "projection", "transition", *pairwise.PRODUCTS)


KINDS = {"composed": Composed}
