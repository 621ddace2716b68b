"""Downloads models from S3 and Cloud Storage."""
