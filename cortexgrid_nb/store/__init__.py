"""Bytes in a directory or in S3: immutable blobs named by their hash, and a few small documents."""
