#!/bin/sh
# A worker for tasks of the type `greet`, made of curl and jq. It needs `raftctl dev`.
# Usage: curl_worker.sh [NUMBER OF TASKS]
set -eu
node=${RAFTSCHED_URL:-http://127.0.0.1:7402}
left=${1:--1}

# Posts its input to a call. Each call below is safe to repeat, which curl does if the node is
# unavailable or busy.
call() {
    answer=$(curl --silent --show-error --fail-with-body --noproxy '*' --max-time 30 \
        --retry 5 --retry-connrefused --header 'content-type: application/json' \
        --data-binary @- "$node/raftsched.v1.WorkerService/$1") || { echo "$answer" >&2; exit 1; }
    printf '%s\n' "$answer" | jq --slurp last  # The answers to the failed tries come first.
}

# The handler: reads a payload, and writes a result.
greet() {
    jq --slurp --compact-output '"hello, " + (first.name // error("the payload has no name"))'
}

while [ "$left" -ne 0 ]; do
    session=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
    # The handler takes far less than the lease. A slower one would have to call Heartbeat.
    leased=$(jq -n --arg session "$session" '{
        worker: {sessionId: $session, name: "curl", types: ["greet"], leaseDuration: "30s"},
        maxTasks: 1, wait: "20s"}' | call LeaseTasks)
    task=$(printf '%s' "$leased" | jq '.tasks[]')
    [ -n "$task" ] || continue

    # The output goes through pipes, since it may be longer than an argument can be.
    if output=$(printf '%s' "$task" | jq --join-output '.payload | @base64d' | greet 2>&1); then
        ending=$(printf '%s' "$output" |
            jq '{outcome: "OUTCOME_SUCCEEDED", result: (tojson | @base64)}')
    else
        ending=$(printf '%s' "$output" |
            jq --raw-input --slurp '{outcome: "OUTCOME_FAILED_PERMANENTLY", error: .}')
    fi
    report=$(printf '%s' "$task" "$ending" |
        jq --slurp '{reports: [(first | {taskId: .id, fencingToken}) + last]}')

    # The call succeeds even if its report is refused. Code 14 is UNAVAILABLE.
    while
        receipt=$(printf '%s' "$report" | call CompleteTasks)
        printf '%s' "$receipt" | jq --exit-status '.receipts[0].error.code == 14' >/dev/null
    do sleep 1; done
    printf '%s' "$receipt" | jq --raw-output '.receipts[] | "\(.taskId): \(.error.message // "reported")"'
    left=$((left - 1))
done
