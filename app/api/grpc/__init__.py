"""The Open Inference Protocol over gRPC. Only `startup` can be imported without the extra `grpc`."""
