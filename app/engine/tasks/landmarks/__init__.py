"""MediaPipe's bundles for faces, hands and poses: detect, crop, find landmarks, project back, and track."""
