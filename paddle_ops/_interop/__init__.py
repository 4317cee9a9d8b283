"""How paddle_ops meets torch's tools. All of its patches to torch, and all its use of private API, are here."""
