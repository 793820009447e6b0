// worker uses the plain calls, as docs/protocol.md describes them.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"raftsched/example/cluster"
	api "raftsched/v1"
)

const slots = 16

var workers = api.NewWorkerServiceClient(cluster.Dial())

func square(ctx context.Context, payload []byte) ([]byte, error) {
	var arguments struct{ N int }
	if err := json.Unmarshal(payload, &arguments); err != nil {
		return nil, err
	}
	select {
	case <-time.After(200 * time.Millisecond):
		return json.Marshal(arguments.N * arguments.N)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func main() {
	for slot := 1; slot < slots; slot++ {
		go work()
	}
	work()
}

func work() {
	for {
		// A repeat of the call has the same session, and so gets the same lease.
		worker := &api.Worker{Tenant: cluster.Tenant, SessionId: cluster.NewID(), Name: "go", Types: []string{"square"}}
		request := &api.LeaseTasksRequest{Worker: worker, Wait: durationpb.New(2 * time.Second)}
		answer, err := workers.LeaseTasks(context.Background(), request)
		if err != nil {
			log.Fatal(err)
		}
		for _, task := range answer.Tasks {
			run(answer.SessionId, task)
		}
	}
}

func run(session string, task *api.LeasedTask) {
	fmt.Println("started", task.Id)
	leased, stop := context.WithCancel(context.Background())
	defer stop()
	go heartbeat(leased, stop, session, task)

	report := &api.Report{TaskId: task.Id, FencingToken: task.FencingToken, Outcome: api.Outcome_OUTCOME_SUCCEEDED}
	var err error
	if report.Result, err = square(leased, task.Payload); err != nil {
		report.Outcome, report.Error = api.Outcome_OUTCOME_FAILED, err.Error()
	}
	for {
		request := &api.CompleteTasksRequest{Tenant: cluster.Tenant, Reports: []*api.Report{report}}
		answer, err := workers.CompleteTasks(context.Background(), request)
		if err != nil {
			log.Fatal(err)
		}
		if !cluster.MayRepeat(codes.Code(answer.Receipts[0].GetError().GetCode())) {
			return
		}
		time.Sleep(100 * time.Millisecond)
	}
}

// heartbeat keeps the lease until its report is durable, and stops the handler if it is revoked.
func heartbeat(leased context.Context, stop func(), session string, task *api.LeasedTask) {
	lease := &api.Lease{TaskId: task.Id, FencingToken: task.FencingToken}
	request := &api.HeartbeatRequest{Tenant: cluster.Tenant, SessionId: session, Leases: []*api.Lease{lease}}
	for {
		select {
		case <-leased.Done():
			return
		case <-time.After(time.Second):
		}
		if answer, _ := workers.Heartbeat(leased, request); len(answer.GetRevocations()) > 0 {
			stop()
		}
	}
}
