"""`kev-mlx mcp`, through the official client."""

import json
import os
import shutil
from contextlib import aclosing, asynccontextmanager

import anyio
import httpx2
import jsonschema
import pytest
from mcp import Client, StdioServerParameters, stdio_client

from kev_mlx.clients.connection import Connection
from kev_server.mcp.descriptions import DECIDE_MANY_SCHEMA, DECIDE_SCHEMA
from kev_server.mcp.server import mcp_server
from kev_server.mcp.tools import Tools
from tests.server.harness import ANSWER, KEY, NOUL, RIGGED, TICKET, state_of

pytestmark = pytest.mark.anyio
QUESTIONS = TICKET["questions"]
ITEMS = ["I was charged twice.", {"subject": "Where is my parcel?"}, '{"looks": "like JSON"}', "Thanks!"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def tools_of(server):
    async with aclosing(Connection(server.url, None, 8)) as connection, Client(mcp_server(Tools(connection))) as agent:
        yield agent


@asynccontextmanager
async def launched(folder, *arguments, mode="auto", **env):
    """The real command, logging to `folder` and obeying the files in it."""
    command = StdioServerParameters(
        command=RIGGED[0], args=[RIGGED[1], "mcp", *map(str, arguments)], env=os.environ | {"RIG": str(folder)} | env
    )
    with (folder / "log").open("w") as log, anyio.fail_after(120):
        async with Client(stdio_client(command, errlog=log), mode=mode) as agent:
            yield agent


def answers_to(client, state, **fields):
    return client.post(ANSWER, json={"state": state, "questions": QUESTIONS, **fields}).json()["answers"]


def assert_same(answers, expected):
    assert list(answers) == list(expected)
    assert answers["urgent"]["noul"] == pytest.approx(expected["urgent"]["noul"], abs=1.0001e-4)
    for name in ("team", "mood"):
        assert answers[name]["probabilities"] == pytest.approx(expected[name]["probabilities"], abs=1.0001e-4)


async def test_local_model_loads_after_the_handshake_and_unloads_when_idle(client, converted, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    async with launched(tmp_path, "--model", folder, "--dtype", "float32", "--keep-alive", "0", mode="legacy") as agent:
        assert [tool.name for tool in (await agent.list_tools()).tools] == ["decide", "decide_many"]
        assert "load" not in (tmp_path / "log").read_text().lower()
        failed = await agent.call_tool("decide", {"state": "Hi.", "questions": NOUL})
        assert failed.is_error and "head.pt" in failed.content[0].text

        shutil.copytree(converted["qwen2-lora"], folder, dirs_exist_ok=True)
        for unloads, state in enumerate(ITEMS[1:3], 1):
            result = await agent.call_tool("decide", {"state": state, "questions": QUESTIONS})
            assert_same(result.structured_content["answers"], answers_to(client, state))
            assert json.loads(result.content[0].text) == result.structured_content
            assert result.structured_content["model"] == "model"  # its folder's name
            while (tmp_path / "log").read_text().count("Unloaded model") < unloads:
                await anyio.sleep(0.05)
    assert "Traceback" not in (tmp_path / "log").read_text()


async def test_running_server_with_its_key_and_model(client, keyed, tmp_path):
    async with launched(tmp_path, "--url", keyed.url, "--url-model", "qwen3-lora", TYPESAFE_API_KEY=KEY) as agent:
        result = await agent.call_tool("decide", {"state": ITEMS[0], "questions": QUESTIONS})
    assert_same(result.structured_content["answers"], answers_to(client, ITEMS[0], model="qwen3-lora"))


@pytest.mark.parametrize(
    ("ranking", "figure"),
    [
        ({"rank_by": "urgent"}, lambda answers: answers["urgent"]["noul"]),
        ({"rank_by": "mood"}, lambda answers: answers["mood"]["score"]),
        ({"rank_by": "team", "rank_option": "billing"}, lambda answers: answers["team"]["probabilities"]["billing"]),
    ],
)
async def test_items_are_ranked(server, client, ranking, figure):
    arguments = {"items": ITEMS, "questions": QUESTIONS, "top": 3} | ranking
    jsonschema.validate(arguments, DECIDE_MANY_SCHEMA)
    expected = [answers_to(client, item) for item in ITEMS]
    async with tools_of(server) as agent:
        results = (await agent.call_tool("decide_many", arguments)).structured_content["results"]
    assert [result["index"] for result in results] == sorted(range(4), key=lambda n: -figure(expected[n]))[:3]
    for result in results:
        assert_same(result["answers"], expected[result["index"]])


async def test_bad_item_fails_alone(server):
    async with tools_of(server) as agent:
        result = await agent.call_tool("decide_many", {"items": ["a", state_of(70_000), "b"], "questions": NOUL})
    assert [item["index"] for item in result.structured_content["results"]] == [0, 2]
    [error] = result.structured_content["errors"]
    assert error["index"] == 1 and "65,536-token limit" in error["error"]


MANY = {"items": ITEMS, "questions": QUESTIONS}


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("decide", {"questions": NOUL}, "state: Field required"),
        ("decide", {"state": "", "questions": {"q": {"type": "boolean"}}}, "questions.q: A question's type must be"),
        ("decide", {"state": "", "questions": {"q": {"type": "noul", "instruction": "Late?"}}}, "'instructions'?"),
        ("decide", {"state": "", "questions": NOUL, "images": ["AA=="]}, "images"),
        ("decide_many", MANY | {"items": "one text"}, "items: Input should be a valid list"),
        ("decide_many", MANY | {"items": ["a"] * 1001}, "at most 1000"),
        ("decide_many", MANY | {"items": [state_of(70_000)]}, "65,536-token limit"),
        ("decide_many", MANY | {"rank_by": "urgency"}, "the id of a question: "),
        ("decide_many", MANY | {"rank_by": "team"}, "rank_option: Must be one of its options"),
        ("decide_many", MANY | {"top": 2}, "rank_by: Required"),
        ("decide_many", MANY | {"sort": "urgent"}, "sort"),
    ],
)
async def test_bad_input_is_a_tool_error_that_names_the_field(server, tool, arguments, words):
    async with tools_of(server) as agent:
        result = await agent.call_tool(tool, arguments)
    assert result.is_error and words in result.content[0].text


async def test_missing_key_is_a_tool_error(keyed):
    async with tools_of(keyed) as agent:
        result = await agent.call_tool("decide_many", MANY)
    assert result.is_error and "API key" in result.content[0].text


async def test_example_in_the_description_is_answered(server):
    example = json.loads(DECIDE_SCHEMA["properties"]["questions"]["description"].partition("Example: ")[2])
    arguments = {"state": ITEMS[0], "questions": example}
    jsonschema.validate(arguments, DECIDE_SCHEMA)
    async with tools_of(server) as agent:
        assert list((await agent.call_tool("decide", arguments)).structured_content["answers"]) == list(example)


async def test_items_are_asked_again_if_the_model_changes_on_the_way():
    fingerprints = iter(["old", "new", "new", "new"])

    def answer(request):
        fingerprint = next(fingerprints)
        return httpx2.Response(200, headers={"x-kev-fingerprint": fingerprint}, json={"answers": fingerprint})

    tools = Tools(Connection("http://localhost", None, transport=httpx2.MockTransport(answer)))
    results = (await tools.decide_many({"items": ["a", "b"], "questions": NOUL}))["results"]
    assert [result["answers"] for result in results] == ["new", "new"]
