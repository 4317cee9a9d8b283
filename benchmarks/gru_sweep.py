from benchmarks.recurrent import sweep

CASES = sweep("GRU")
