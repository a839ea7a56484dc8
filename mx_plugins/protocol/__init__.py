"""The control plane: ModelExpress's refit protocol and our run service, over gRPC. No weights pass here."""
