#!/bin/sh
# A task's whole life with grpcurl, which learns the API by reflection. It needs `raftctl dev`.
set -eu
unset https_proxy HTTPS_PROXY  # grpcurl would send everything there.
endpoints=${RAFTSCHED_ENDPOINTS:-127.0.0.1:7400}
id=greet-$$-$(date +%s)

call() {
    grpcurl -plaintext -d "$2" "${endpoints%%,*}" "raftsched.v1.$1"
}

# In JSON, bytes are base64.
payload=$(printf '{"name": "world"}' | base64)
call TaskService/SubmitTask '{"task": {"id": "'"$id"'", "type": "greet", "payload": "'"$payload"'", "delay": "1s"}}'

leased=$(call WorkerService/LeaseTasks '{"worker": {"session_id": "'"$id"'", "name": "grpcurl", "types": ["greet"]}}')
echo "$leased"
token=$(echo "$leased" | sed -n 's/.*"fencing.*oken": "\([0-9]*\)".*/\1/p')
lease='"task_id": "'"$id"'", "fencing_token": "'"$token"'"'

call WorkerService/Heartbeat '{"session_id": "'"$id"'", "leases": [{'"$lease"'}]}'

result=$(printf '"hello, world"' | base64)
call WorkerService/CompleteTasks '{"reports": [{'"$lease"', "outcome": "OUTCOME_SUCCEEDED", "result": "'"$result"'"}]}'

call TaskService/GetTask '{"id": "'"$id"'"}'
