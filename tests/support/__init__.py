"""What the test files share."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 removed it")
