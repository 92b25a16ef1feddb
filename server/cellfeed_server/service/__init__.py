"""The gRPC service. All state here belongs to the event loop; whatever blocks runs in a thread."""
