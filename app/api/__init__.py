"""The server: HTTP and gRPC front ends over one service. It never imports torch."""
