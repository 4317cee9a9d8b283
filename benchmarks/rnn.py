from benchmarks.lstm import SIZES
from benchmarks.recurrent import case

CASES = [case("RNN", *sizes) for sizes in SIZES]
