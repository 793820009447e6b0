"""The fuzz target for requests in JSON. An input is a call's name, a space and the body."""

from contextlib import suppress
from random import Random

from google.protobuf import json_format

from raftsched.gateway.transport.connect.json_requests import parse
from tests.gateway.descriptors import METHODS, request_of
from tests.gateway.services.test_bad_input import fill


def requests():
    random, found = Random(0), []
    for name in sorted(METHODS) * 3:
        with suppress(ValueError, json_format.Error):  # A value is out of range.
            fill(request := request_of(METHODS[name]), random, [1])
            found.append(f"{name} {json_format.MessageToJson(request, indent=None)}".encode())
    return found


def read_request(data):
    name, _, body = data.partition(b" ")
    method = METHODS.get(name.decode(errors="replace"), METHODS["TaskService/SubmitTask"])
    parse(body, request := request_of(method))
    # Answers repeat what was asked, so whatever is read must be possible to write.
    parse(json_format.MessageToJson(request).encode(), again := request_of(method))
    assert json_format.MessageToDict(again) == json_format.MessageToDict(request)
