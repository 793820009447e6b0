// Package cluster makes calls that go on at the next node.
package cluster

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"log"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Tenant is empty for the default one.
var Tenant = os.Getenv("RAFTSCHED_TENANT")

// Conn serves any stub's unary calls. Each request must be safe to repeat.
type Conn struct {
	grpc.ClientConnInterface
	nodes   []*grpc.ClientConn
	current atomic.Int64
}

// Dial uses the nodes in RAFTSCHED_ENDPOINTS.
func Dial() *Conn {
	endpoints := os.Getenv("RAFTSCHED_ENDPOINTS")
	if endpoints == "" {
		endpoints = "127.0.0.1:7400"
	}
	conn := &Conn{}
	for _, endpoint := range strings.Split(endpoints, ",") {
		// gRPC would send everything to the proxy in https_proxy.
		node, err := grpc.Dial(endpoint, grpc.WithInsecure(), grpc.WithNoProxy())
		if err != nil {
			log.Fatal(err)
		}
		conn.ClientConnInterface, conn.nodes = node, append(conn.nodes, node)
	}
	return conn
}

// Invoke tries the nodes in turn until one answers or the context ends.
func (c *Conn) Invoke(ctx context.Context, method string, request, answer any, options ...grpc.CallOption) error {
	for {
		current := c.current.Load()
		try, cancel := context.WithTimeout(ctx, 3*time.Second)
		err := c.nodes[int(current)%len(c.nodes)].Invoke(try, method, request, answer, options...)
		cancel()
		if !MayRepeat(status.Code(err)) || ctx.Err() != nil {
			return err
		}
		c.current.CompareAndSwap(current, current+1)
		time.Sleep(100 * time.Millisecond)
	}
}

// MayRepeat tells whether another try can have another outcome.
func MayRepeat(code codes.Code) bool {
	return code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.ResourceExhausted
}

// NewID is for tasks and sessions.
func NewID() string {
	id := make([]byte, 16)
	if _, err := rand.Read(id); err != nil {
		log.Fatal(err)
	}
	return hex.EncodeToString(id)
}
