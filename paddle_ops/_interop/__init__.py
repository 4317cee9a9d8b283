"""How paddle_ops meets torch's tools. All its patches of torch and its use of private API are here."""
