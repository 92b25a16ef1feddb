"""The gRPC service. Each call runs on a thread of its own; the event loop only keeps house."""
