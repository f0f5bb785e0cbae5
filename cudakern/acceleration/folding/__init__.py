"""Runs the layers and blocks of folding models on our ops, without importing the models."""

from cudakern.acceleration.folding.accelerated import Accelerated, Wrapper
from cudakern.acceleration.folding.pair_track import PairTrack
from cudakern.acceleration.folding.recognise import CONVENTIONS, convert_folding
from cudakern.acceleration.folding.trimul import TRIMULS

__all__ = ["CONVENTIONS", "TRIMULS", "Accelerated", "PairTrack", "Wrapper", "convert_folding"]
