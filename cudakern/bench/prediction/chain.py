"""A made-up protein chain, from which each model's features are derived."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ATOMS_PER_RESIDUE = 8
TEMPLATES = 4
"""Protenix and OpenFold3 embed this many, even if all are empty."""

_AMINO_ACIDS = 20
_NAME_LENGTH, _CHARACTERS = 4, 64


class Chain(NamedTuple):
    msa: Tensor
    """[sequences, n] amino acids. The first row is the chain itself."""
    deletions: Tensor
    """[sequences, n], from 0 to 1."""
    positions: Tensor
    """[atoms, 3], in each residue's reference conformer."""
    elements: Tensor
    """[atoms]"""
    names: Tensor
    """[atoms, 4, 64], one-hot."""

    @classmethod
    def random(cls, n: int, sequences: int, device: str, seed: int) -> "Chain":
        """The same on every device. It leaves the global generators alone."""
        atoms, generator = n * ATOMS_PER_RESIDUE, torch.Generator().manual_seed(seed)
        with torch.device("cpu"):
            drawn = (
                torch.randint(_AMINO_ACIDS, (sequences, n), generator=generator),
                (torch.rand(sequences, n, generator=generator) * 10 - 9).relu(),
                torch.randn(atoms, 3, generator=generator),
                torch.randint(6, 9, (atoms,), generator=generator),
                torch.randint(_CHARACTERS, (atoms, _NAME_LENGTH), generator=generator),
            )
        msa, deletions, positions, elements, names = (each.to(device) for each in drawn)
        return cls(msa, deletions, positions, elements, F.one_hot(names, _CHARACTERS))

    @property
    def residue_of_atom(self) -> Tensor:
        return torch.arange(len(self.elements), device=self.msa.device) // ATOMS_PER_RESIDUE

    def features(self, residue_types: int, elements: int, first_type: int = 0) -> dict[str, Tensor]:
        """Those that all three models name alike, with no batch dimension."""
        index = torch.arange(self.msa.shape[1], device=self.msa.device)
        ids = {name: torch.zeros_like(index) for name in ("asym_id", "entity_id", "sym_id")}
        return ids | {
            "token_index": index,
            "residue_index": index.clone(),
            "profile": F.one_hot(self.msa + first_type, residue_types).float().mean(0),
            "has_deletion": (self.deletions > 0).float(),
            "deletion_value": self.deletions,
            "deletion_mean": self.deletions.mean(0),
            "ref_pos": self.positions,
            "ref_charge": torch.zeros_like(self.elements, dtype=torch.float32),
            "ref_element": F.one_hot(self.elements, elements),
            "ref_atom_name_chars": self.names,
            "ref_space_uid": self.residue_of_atom,
        }
