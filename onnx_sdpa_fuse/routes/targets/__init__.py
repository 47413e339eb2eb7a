"""One file per operator. Each lists its objections to a block, and emits its node."""
