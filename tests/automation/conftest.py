from tests.histories import past, record_factory  # noqa: F401
