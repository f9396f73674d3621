"""`toolweave diagnose`: its checks, the masking of what they quote, and its export."""
