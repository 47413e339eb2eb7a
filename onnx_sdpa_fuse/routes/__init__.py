"""The ways in which a block can become a fused node, for every pass that emits one."""
