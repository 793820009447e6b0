"""Reading requests as JSON."""

from random import Random

import pytest
from google.protobuf import json_format

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.gateway.transport.connect.json_requests import parse
from raftsched.v1.task_service_pb2 import SubmitTasksRequest
from tests.gateway.descriptors import METHODS, request_of
from tests.gateway.services.test_bad_input import fill


def task(fields):
    return b'{"tasks": [{%b}]}' % fields.encode()


MISTAKES = {
    b"": "the body is empty",
    b"\xef\xbb\xbf{}": "byte order mark",
    "{}".encode("utf-16"): "byte order mark",
    b'{"tenant": "\xe9"}': "not UTF-8, at byte 12",
    b"{'tenant': 'a'}": "line 1, column 2",
    b"{}\n{}": "line 2, column 1",
    b"[]": "the request must be an object",
    b"null": "the request must be an object",
    b"[" * 100_000: "nested too deeply",
    b'{"tenant": NaN}': "has no NaN",
    b'{"tenant": "a", "tenant": "b"}': "'tenant' is given twice",
    b'{"tennant": "a"}': "no field 'tennant'; did you mean tenant?",
    b'{"zzz": 1}': "its fields are tenant, tasks",
    b'{"tasks": {}}': "tasks must be an array",
    b'{"tasks": [[]]}': "tasks[0] must be an object",
    b'{"tasks": [null]}': "tasks[0] must be an object",
    b'{"tasks": [%b{}]}' % (b"{}," * limits.MAX_JSON_VALUES): "at most 200000 values",
    task('"id": 7'): "tasks[0].id must be a string",
    task(r'"id": "\ud800"'): "surrogate",
    task('"payload": {"a": 1}'): "tasks[0].payload must be a string of base64",
    task(r'"payload": "{\"ab\": 12}"'): "base64",
    task('"payload": "hello"'): "base64",
    task('"payload": "YQ==YQ=="'): "base64",
    task('"delay": 60'): 'such as "90s"',
    task('"delay": "1h"'): 'such as "90s"',
    task('"delay": "999999999999s"'): "Duration",
    task('"options": {"max_attempts": 1, "maxAttempts": 2}'): "both max_attempts and maxAttempts",
    task('"options": {"maxAtempts": 1}'): "tasks[0].options has no field",
    task('"options": {"maxAttempts": 1.5}'): "a whole number",
    task('"options": {"maxAttempts": true}'): "a whole number",
    task('"options": {"maxAttempts": 99999999999}'): "out of range",
    task('"options": {"maxAttempts": %s}' % ("9" * 5000)): "digits",
    task('"options": {"priority": "high"}'): "one of PRIORITY_UNSPECIFIED, ",
    task(r'"options": {"priority": "\ud800"}'): "priority must be one of",
    task('"options": {"priority": true}'): "one of",
    task('"options": {"labels": {"a": 1}}'): "labels['a'] must be a string",
}


@pytest.mark.parametrize("body", MISTAKES, ids=MISTAKES.values())
def test_a_mistake_is_named(body):
    with pytest.raises(InvalidArgument) as refusal:
        parse(body, SubmitTasksRequest())
    assert MISTAKES[body] in refusal.value.message and len(refusal.value.message) < 500


def test_punctuation_in_a_string_is_not_counted_as_values():
    parse(task('"id": "%s"' % (r"\",[" * limits.MAX_JSON_VALUES)), request := SubmitTasksRequest())
    assert request.tasks[0].id == '",[' * limits.MAX_JSON_VALUES


@pytest.mark.parametrize("payload", ["+/8=", "+/8", "-_8=", "-_8"])
def test_every_form_that_the_mapping_allows_is_read(payload):
    options = '{"max_attempts": "3", "priority": 2, "timeout": null}'
    parse(task(f'"payload": "{payload}", "options": {options}'), request := SubmitTasksRequest())
    expected = {"payload": b"\xfb\xff", "options": {"max_attempts": 3, "priority": 2}}
    assert request == SubmitTasksRequest(tasks=[expected])


@pytest.mark.parametrize("name", METHODS)
def test_what_the_library_writes_is_read_as_the_library_reads_it(name):
    random, compared = Random(name), 0
    while compared < 10:
        try:
            fill(written := request_of(METHODS[name]), random, [1])
            text = json_format.MessageToJson(written, preserving_proto_field_name=compared % 2)
            expected = json_format.Parse(text, type(written)())
        except (ValueError, json_format.Error):  # A number, a time or a duration is out of range.
            continue
        parse(text.encode(), request := type(written)())
        assert str(request) == str(expected)
        compared += 1
