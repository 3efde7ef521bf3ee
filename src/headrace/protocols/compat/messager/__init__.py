"""Messager: publishing and subscribing over gRPC."""
