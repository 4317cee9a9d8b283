"""A file for each op, with its public function, its formula and gradient in plain torch, and the sizes at
which Inductor keeps its kernel.

The formulas serve every route that is not a kernel: other devices, higher derivatives, Inductor and
TorchScript. Each has the arguments of the operator whose name it is registered under.
"""
