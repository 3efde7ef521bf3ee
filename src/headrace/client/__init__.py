"""The Python SDK. Its public names are those that `headrace` itself exports."""
