"""The programs, by the names of their packages."""

from cudakern.bench.prediction import boltz, openfold3, protenix

PROGRAMS = {"boltz": boltz.PROGRAM, "protenix": protenix.PROGRAM, "openfold3": openfold3.PROGRAM}
