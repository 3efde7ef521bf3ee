from tests.embedded import embed, hr  # noqa: F401
