#!/bin/sh
# build.sh DIRECTORY: generates the stubs, and builds the producer and the worker there.
#
# It uses Debian's golang-go, golang-google-grpc-dev, golang-google-protobuf-dev, protoc-gen-go,
# protoc-gen-go-grpc, golang-github-golang-protobuf-1-5-dev, protobuf-compiler and libprotobuf-dev.
# In a module of your own, map the protos to your package with protoc's M options.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1/src/raftsched"
cd "$1"
cp -r "$here" src/raftsched/example
protoc -I"$here/../../proto" --go_out=src --go-grpc_out=src \
    raftsched/v1/task.proto raftsched/v1/task_service.proto raftsched/v1/worker_service.proto
for program in producer worker; do
    GO111MODULE=off GOPATH="$PWD:/usr/share/gocode" go build -o $program raftsched/example/$program
done
