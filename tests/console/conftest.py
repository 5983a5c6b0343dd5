import pytest

from tests.console.user import User
from tests.histories import past, record_factory  # noqa: F401


@pytest.fixture
def sit():
    """Seats a user at a new console."""
    users = []

    def seat(workbench):
        users.append(User(workbench))
        return users[-1]

    yield seat
    for user in users:
        for campaign in user.console.campaigns:
            if not campaign.done:
                campaign.cancel()
        user.console.close()
        user.settle()
