package tcp

import (
	"context"
	"testing"

	"github.com/shunter-ep/shunter/internal/transport"
	"github.com/shunter-ep/shunter/internal/transport/link"
	"github.com/shunter-ep/shunter/internal/transport/transporttest"
)

func open(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
	return link.Connect(ctx, job, New(job), peers, regions)
}

func TestContract(t *testing.T) { transporttest.Contract(t, open) }

func Benchmark(b *testing.B) { transporttest.Benchmarks(b, open) }
