"""Java's client, Node's fetch and MCP's SDK, directly and through nginx, if installed."""

import json
import shutil
import socket
import subprocess

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from test_service import ACME, RESET, TOKENS, eventually, running

# Only the paths of its files differ from the defaults. /kb/ is passed on, and /cut/ is removed.
NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {
        listen 127.0.0.1:%d;
        location / { proxy_pass %s; }
        location /cut/ { proxy_pass %s/; }
    }
}"""
# Each posts the body twice to each address, the second time on a kept connection.
JAVA = """
import java.net.URI;
import java.net.http.*;
class Post {
    public static void main(String[] given) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int n = 4; n < 2 * given.length; n++) {
            var request = HttpRequest.newBuilder(URI.create(given[n / 2] + "/search"))
                .headers("Authorization", "Bearer " + given[0], "Content-Type", "application/json")
                .POST(HttpRequest.BodyPublishers.ofString(given[1])).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}"""
NODE = """
const [token, body, ...addresses] = process.argv.slice(2);
const headers = {Authorization: `Bearer ${token}`, "Content-Type": "application/json"};
for (const address of addresses.flatMap((each) => [each, each]))
  console.log(await (await fetch(`${address}/search`, {method: "POST", headers, body})).text());
"""


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def service():
    with running(tokens=TOKENS, path_prefix="/kb") as service:
        yield service


@pytest.fixture(scope="module")
def addresses(service, tmp_path_factory):
    direct, folder = f"http://127.0.0.1:{service.port}", tmp_path_factory.mktemp("nginx")
    if not shutil.which("nginx"):
        yield [direct]
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(NGINX % (port, direct, direct))
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            eventually((folder / "nginx.pid").exists)
            yield [direct, *(f"http://127.0.0.1:{port}{path}" for path in ("", "/kb", "/cut"))]
        finally:
            nginx.terminate()


@pytest.mark.parametrize(
    ("needed", "program", "file", "source"),
    [("javac", "java", "Post.java", JAVA), ("node", "node", "post.mjs", NODE)],
    ids=["java", "node"],
)
def test_a_program_gets_its_hits(service, addresses, tmp_path, needed, program, file, source):
    installed(needed)
    (tmp_path / file).write_text(source)
    command = [program, tmp_path / file, ACME, json.dumps(RESET), *addresses]
    replies = map(json.loads, subprocess.check_output(command, timeout=120).splitlines())
    assert list(replies) == [service.ok("/search", RESET, ACME)] * 2 * len(addresses)


@pytest.mark.parametrize(("mode", "path"), [("auto", "/mcp"), ("legacy", "/mcp/")])
async def test_an_agent_gets_its_hits(addresses, mode, path):
    headers = {"Authorization": f"Bearer {ACME}"}
    for address in addresses:
        async with (
            httpx2.AsyncClient(headers=headers, trust_env=False) as web,
            Client(streamable_http_client(address + path, http_client=web), mode=mode) as client,
        ):
            assert len((await client.call_tool("search", RESET)).structured_content["hits"]) == 2
