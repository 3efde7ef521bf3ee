"""VFMP: publishing over HTTP, and consuming over gRPC."""
