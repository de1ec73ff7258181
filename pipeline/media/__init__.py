"""From image, video and audio files to examples. Only `options` is imported for a configuration of text."""
