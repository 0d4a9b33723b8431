"""What a run stores: its directory, identity, record, scores and checkpoints."""
