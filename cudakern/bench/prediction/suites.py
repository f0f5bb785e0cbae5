"""The suites of whole predictions, and of Boltz's MSA module."""

from functools import partial

from cudakern.bench import parsing
from cudakern.bench.figures import largest, lowest, mean, summary
from cudakern.bench.suite import Suite

_predictions = partial(parsing.cases, prefix="prediction:")
_AGAINST = "after accelerate against the same with cuEquivariance, wall time"

SUITES = {
    "prediction": Suite(
        f"Boltz-2's whole forward pass {_AGAINST}, from the second protein on",
        _predictions("boltz,200 boltz,400,l2 boltz,800 boltz,1500"),
        summarise=summary(
            geometric_mean=mean(),
            lowest_ratio=lowest(),
            largest_noise=largest("noise", where=",l2"),
            share_of_peers_memory_at_1500=largest("share_of_peer", where=",1500"),
        ),
    ),
    "prediction-samples": Suite(
        "the same with 5 diffusion samples",
        _predictions("boltz,400,d5"),
        summarise=summary(ratio=mean()),
    ),
    "prediction-first": Suite(
        "the same for the first protein, with accelerate and all tuning included, wall time",
        _predictions("boltz,400,first"),
        summarise=summary(ratio=mean()),
    ),
    "prediction-longest": Suite(
        "the longest protein that Boltz-2 fits in 80 GB after accelerate, and with cuEquivariance",
        parsing.cases("longest:boltz,6300"),
        summarise=summary(longest=largest("longest"), peer_longest=largest("peer_longest")),
    ),
    "prediction-others": Suite(
        f"Protenix's and OpenFold3's whole forward pass {_AGAINST}, from the second protein on",
        _predictions("protenix,400 protenix,800 openfold3,400 openfold3,800"),
        summarise=summary(
            protenix=mean(where="protenix"),
            openfold3=mean(where="openfold3"),
            lowest_ratio=lowest(),
        ),
    ),
    "msa-module": Suite(
        f"Boltz-2's MSA module on 1,024 sequences {_AGAINST}",
        parsing.cases("400 800", prefix="msa-module:"),
    ),
}
