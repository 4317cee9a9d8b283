from benchmarks.gru_cell import cases

CASES = cases("LSTMCell")
