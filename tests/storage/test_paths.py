"""Paths that are given as URLs."""

import traceback
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.cli.main import main
from bridge.storage.paths import locate
from bridge.storage.urls import without_secrets


@pytest.mark.parametrize("name", ["my model", "100%", "%20", "é#1?", "a+b"])
def test_a_file_url_is_decoded(name, tmp_path):
    bridge.convert({"w": np.ones(2)}, (tmp_path / name).as_uri())
    assert [path.name for path in tmp_path.iterdir()] == [name]
    url = (tmp_path / name).as_uri()
    for spelling in (url, Path(url), url.replace("file://", "file://localhost"), tmp_path / name):
        assert "w" in bridge.open(spelling)


def test_a_file_url_of_another_host_is_no_relative_path():
    with pytest.raises(bridge.FormatError, match="another host"):
        locate("file://elsewhere/run")


@pytest.mark.parametrize(
    "url",
    [
        "https://user:SECRET@host.invalid/m.safetensors?X-Amz-Signature=SECRET",
        "https://user:SECRET/SECRET?SECRET@host.invalid/m",
        "https://host.invalid/m?by=a@b&sig=SECRET",
        "https://host.invalid/m#SECRET",
        Path("https://SECRET@host.invalid/m"),
        " simplecache::https://user:SECRET@host.invalid/m",
        "s3://key:SECRET/SECRET@bucket/m",
        "s3://bucket/m?X-Amz-Credential=SECRET&X-Amz-Signature=SECRET",
        "gs://bucket/m?access_token=SECRET",
        "file://user:SECRET@host.invalid/m",
    ],
)
def test_a_password_or_signature_is_never_shown(url):
    with pytest.raises(bridge.FormatError) as raised:
        locate(url)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_the_command_does_not_echo_a_secret_that_it_has_no_use_for(capsys):
    with pytest.raises(SystemExit):
        main(["ls", "model", "https://user:SECRET@host.invalid/m"])
    assert "https://***@host.invalid/m" in capsys.readouterr().err


def test_what_is_no_secret_is_still_shown():
    said = 'Could not connect to "http://me:SECRET@proxy:81/bucket/key?uploadId=SECRET" in time'
    assert without_secrets(said) == 'Could not connect to "http://***@proxy:81/bucket/key?***" in time'
    for url in ("s3://bucket/me@home/what?", "gs://bucket/rate=1&tokens=4096"):
        assert locate(url).url == url
