"""What puts the step of a `scan` on the recurrent kernels.

A step goes this way:

  _interop/capture.py   Dynamo turns it into a graph, and guards all that it closed over
  recording.py          that graph runs on fake tensors, and leaves a record of torch's operators
  lowering.py           those that lead from one state to the next become `terms.py`'s arithmetic on one unit
  cell.py               that arithmetic is arranged as the kernels' gates, inputs and states
  source.py             and is written out in both passes, for compiler.py
  program.py            runs the other operators once for all steps, before and after the kernels
"""
