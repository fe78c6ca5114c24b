"""A local S3 with the bucket `prompts`, whose outages a test controls."""

import pytest

from support.servers import serving


class S3:
    def __init__(self):
        from moto.server import create_backend_app

        self._moto = create_backend_app("s3")
        self.client = None
        self.is_down, self.status = False, "507 Unavailable"  # with 503, Arrow would take seconds to give up
        self.num_failed = self._failures_per_request = self._failures_left = 0

    def put(self, key, body):
        self.client.put_object(Bucket="prompts", Key=key, Body=body)

    def fail_each_request(self, times):
        self._failures_per_request = self._failures_left = times

    def __call__(self, request, start_response):
        if not (self.is_down or self._failures_left):
            self._failures_left = self._failures_per_request
            return self._moto(request, start_response)
        self.num_failed, self._failures_left = self.num_failed + 1, max(0, self._failures_left - 1)
        start_response(self.status, [("Content-Length", "0")])
        return []


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """The environment points to it."""
    import boto3
    from moto.s3.models import s3_backends

    server = S3()
    with serving(server) as endpoint:
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(tmp_path / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        }.items():
            monkeypatch.setenv(name, value)
        server.client = boto3.client("s3", endpoint_url=endpoint)
        server.client.create_bucket(Bucket="prompts")
        yield server
    s3_backends.reset()
