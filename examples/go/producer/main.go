// producer [COUNT] submits tasks over five seconds, and adds up their results.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"raftsched/example/cluster"
	api "raftsched/v1"
)

func main() {
	count := 10
	if len(os.Args) > 1 {
		given, err := strconv.Atoi(os.Args[1])
		check(err)
		count = given
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	tasks := api.NewTaskServiceClient(cluster.Dial())

	var submitted []*api.Task
	for n := 1; n <= count; n++ {
		// The id is chosen here, so that a repeated call makes no second task.
		task := &api.NewTask{Id: cluster.NewID(), Type: "square", Payload: fmt.Appendf(nil, `{"n": %d}`, n)}
		answer, err := tasks.SubmitTask(ctx, &api.SubmitTaskRequest{Tenant: cluster.Tenant, Task: task})
		check(err)
		submitted = append(submitted, answer.Task)
		time.Sleep(5 * time.Second / time.Duration(count))
	}

	sum := 0
	for _, task := range submitted {
		for task.FinishTime == nil {
			request := &api.WaitTaskRequest{Tenant: cluster.Tenant, Id: task.Id, Wait: durationpb.New(2 * time.Second)}
			answer, err := tasks.WaitTask(ctx, request)
			check(err)
			task = answer.Task
		}
		if task.State != api.State_STATE_SUCCEEDED {
			log.Fatalf("task %s: %s", task.Id, task.Error)
		}
		var square int
		check(json.Unmarshal(task.Result, &square))
		sum += square
	}
	fmt.Printf("%d squares add up to %d\n", count, sum)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
