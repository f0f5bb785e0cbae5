"""The self_attention family's variant."""

from codegen.families import pairwise


class Composed(pairwise.Composed):
    op = "self_attention"
    needs = ("attention", "attention_grad", "projection", "transition", *pairwise.NEEDS)


KINDS = {"composed": Composed}
