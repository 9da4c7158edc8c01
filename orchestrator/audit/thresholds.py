"""The `audit` section of a config file."""

from tasks.settings import BaseSettings


class Thresholds(BaseSettings):
    """Verdicts follow from the rows' statuses, which takes no threshold."""
