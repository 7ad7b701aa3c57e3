"""Reading heads, the threshold graph, its interpreter and its range proofs."""
