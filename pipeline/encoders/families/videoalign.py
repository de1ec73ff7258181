"""Two videos that people have rated, for VideoAlign."""

from oneshape.encoders.chats import ChatEncoder


class RatingEncoder(ChatEncoder):
    """Each side of a pair has media of its own, and no answer."""

    _rated = True
