"""Data URLs, and fetching from loopback servers. localhost and 127.0.0.1 are two hosts to it."""

import base64
import os
import subprocess
from urllib.parse import quote

import pytest

from support.web_site import redirect, serving

BODY = bytes(range(256)) * 4
BASE64 = base64.b64encode(BODY).decode()


@pytest.fixture
def driver(build_dir):
    """Gives the bytes, or the error as a string."""

    def run(*arguments, **environment):
        command = [build_dir / "tests" / "process_image", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, env=os.environ | environment)
        assert done.returncode in (0, 1)
        return done.stderr.decode() if done.returncode else done.stdout

    return run


@pytest.fixture
def read_data(driver, tmp_path):
    def read(url):
        (tmp_path / "url").write_text(url)
        return driver("data", tmp_path / "url")

    return read


DATA_URLS = {
    "plain": f"data:image/png;base64,{BASE64}",
    "unpadded": f"data:image/png;base64,{BASE64.rstrip('=')}",
    "lines": "data:image/png;base64," + base64.encodebytes(BODY).decode().replace("\n", "\r\n"),
    "url_safe": "data:image/png;base64," + base64.urlsafe_b64encode(BODY).decode(),
    "escaped": "data:image/png;base64," + quote(BASE64, safe=""),
    "pieces": "data:;base64,"
    + (base64.b64encode(BODY[:100]) + base64.b64encode(BODY[100:])).decode(),
    "other_type": f"DATA:application/octet-stream;charset=utf-8; BASE64, {BASE64}\n",
}


@pytest.mark.parametrize("name", DATA_URLS)
def test_data_url(read_data, name):
    assert read_data(DATA_URLS[name]) == BODY


def test_wrong_data_url(read_data):
    assert "not valid base64, from character 2" in read_data(f"data:image/png;base64,b'{BASE64}'")
    for url in ["data:image/svg+xml,<svg/>", "data:image/png;base64", "data:,", BASE64]:
        assert "must be like data:image/png;base64," in read_data(url)


@pytest.fixture
def site():
    with serving(BODY) as server:
        yield server


@pytest.fixture
def fetch(driver):
    def run(url, hosts=("127.0.0.1",), seconds=60, limit=10**5, cancel_after=600, **environment):
        return driver("fetch", url, seconds, limit, cancel_after, *hosts, **environment)

    return run


def test_allowed_hosts(site, fetch):
    assert fetch(f"{site.url}/image/a é.png?b=%20#c") == BODY
    assert site.seen[0][0].upper() == "/IMAGE/A%20%C3%A9.PNG?B=%20"
    assert fetch(f"{site.other_url}/image", ["127.0.0.1", "LocalHost"]) == BODY
    assert fetch(f"{site.url}/image", [f"127.0.0.1:{site.server_port}"]) == BODY


def test_other_hosts_are_not_reached(site, fetch):
    for hosts in (["127.0.0.1"], ["host"], ["local"], [f"localhost:{site.server_port + 1}"]):
        assert "names localhost, which --allowed-media" in fetch(f"{site.other_url}/image", hosts)
    assert "fetches no images" in fetch(f"{site.url}/image", [])
    assert "whole host names" in fetch(f"{site.url}/image", [site.url])
    assert "names localhost" in fetch(f"{site.other_url}#@127.0.0.1/image")
    assert "user or a password" in fetch(site.other_url.replace("//", "//127.0.0.1@"))
    assert "user or a password" in fetch(site.url.replace("//", "//me:secret@"))
    assert not site.seen


def test_each_redirect_is_checked(site, fetch):
    elsewhere = redirect(site, redirect(site, f"{site.other_url}/image"))
    assert "a redirect from the image's URL names localhost" in fetch(elsewhere)
    assert len(site.seen) == 2
    assert fetch(elsewhere, ["127.0.0.1", "localhost"]) == BODY
    assert fetch(redirect(site, "/image")) == BODY
    assert "user or a password" in fetch(redirect(site, site.url.replace("//", "//me:secret@")))
    assert "more than 10 times" in fetch(f"{site.url}/loop")
    assert not any("Cookie" in headers for _, headers in site.seen)


def test_only_http(site, fetch, tmp_path):
    (tmp_path / "image").write_bytes(BODY)
    for url in [(tmp_path / "image").as_uri(), site.url.replace("http", "ftp")]:
        assert "must begin with" in fetch(url)
        assert "not a valid http or https URL" in fetch(redirect(site, url))


def test_no_proxy_and_no_credentials(site, fetch, tmp_path):
    (tmp_path / ".netrc").write_text("default login me password secret\n")
    with serving(BODY) as proxy:
        environment = dict.fromkeys(["http_proxy", "all_proxy", "ALL_PROXY"], proxy.url)
        environment |= {"no_proxy": "", "NO_PROXY": "", "HOME": str(tmp_path)}
        assert fetch(f"{site.url}/image", **environment) == BODY
        assert not proxy.seen
    assert set(site.seen[0][1]) == {"Host", "User-Agent", "Accept"}


def test_limits(site, fetch):
    assert fetch(f"{site.url}/image", limit=len(BODY)) == BODY
    assert "more than 1023 bytes" in fetch(f"{site.url}/image", limit=len(BODY) - 1)
    assert "more than 100000 bytes" in fetch(f"{site.url}/endless")
    for path in ("silent", "drip"):
        assert "within 0.3 s" in fetch(f"{site.url}/{path}", seconds=0.3)
        assert "cancelled" in fetch(f"{site.url}/{path}", cancel_after=0.2)


def test_failures_name_the_host_alone(site, fetch):
    error = fetch(f"{site.url}/missing?token=secret")
    assert error == "cannot fetch the image from 127.0.0.1: it answered with status 404\n"
    assert "cannot fetch the image from 127.0.0.1" in fetch(f"{site.url}/short")
