"""What each kind of stock model needs in order to run on a packed batch. Importing a file registers its models."""

from oneshape.sharding.xla.models import bert, gemma3, gemma4, llava, paligemma, qwen_vl, smolvlm, t5, whisper

__all__ = ["bert", "gemma3", "gemma4", "llava", "paligemma", "qwen_vl", "smolvlm", "t5", "whisper"]
