"""What an AWS profile gives the S3 client. No request is sent."""

import pytest

from feeder._io.remote import _aws_options
from tests.support.s3 import KEY, SECRET, environment

PROFILE_ENDPOINT = "http://127.0.0.1:9"


@pytest.mark.parametrize("has_variable", [False, True])
def test_a_profile_names_the_server_unless_a_variable_does(tmp_path, monkeypatch, has_variable):
    (config := tmp_path / "config").write_text(
        f"[profile lab]\nendpoint_url = {PROFILE_ENDPOINT}\n"
        f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    variables = environment("http://127.0.0.1:1") | {"AWS_PROFILE": "lab"}
    for name, value in (variables | {"AWS_CONFIG_FILE": str(config)}).items():
        monkeypatch.setenv(name, value)
        if "ACCESS_KEY" in name or (name.startswith("AWS_ENDPOINT") and not has_variable):
            monkeypatch.delenv(name)
    options = _aws_options()
    assert options.get("endpoint") == (None if has_variable else PROFILE_ENDPOINT)
    assert options["credential_provider"]()["secret_access_key"] == SECRET
