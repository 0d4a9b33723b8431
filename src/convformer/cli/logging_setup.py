"""The log of a command's process."""

import logging

from convformer.runtime.environment import get_rank


def start_logging() -> None:
    """Send progress to standard error. Under torchrun, only the main process logs progress."""
    logger = logging.getLogger("convformer")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO if get_rank() == 0 else logging.ERROR)
