"""Every call of the public API, found in the generated code rather than in any list."""

import importlib
import pkgutil

from google.protobuf import message_factory

import raftsched.v1

METHODS = {
    f"{service.name}/{method.name}": method
    for module in pkgutil.iter_modules(raftsched.v1.__path__, "raftsched.v1.")
    if module.name.endswith("_pb2")
    for service in importlib.import_module(module.name).DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def path_of(method):
    return f"/{method.containing_service.full_name}/{method.name}"


def request_of(method, **fields):
    return message_factory.GetMessageClass(method.input_type)(**fields)
