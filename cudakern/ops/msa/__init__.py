"""The two ops between an MSA and the pair tensor."""
