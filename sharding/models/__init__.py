"""Stock transformers models on packed batches. `forward.py` is the way in, and `trainer.py` has the Trainer."""
