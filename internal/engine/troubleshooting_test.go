package engine

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// countOne plans one token, all of whose choices have the given id.
func countOne(ctx context.Context, g *Group, topK int, id int64) error {
	p, planErr := g.NewPlan(plan.Shape{Tokens: 1, TopK: topK, Experts: 4})
	ids, idsErr := g.Alloc(int64(8 * topK))
	sendTable, tableErr := g.Alloc(p.SendTableBytes())
	if err := errors.Join(planErr, idsErr, tableErr, g.Write(ids.Addr, mem.Bytes(slices.Repeat([]int64{id}, topK)))); err != nil {
		return err
	}
	p.SendTable = sendTable
	return g.Count(ctx, &p, Routing{IDs: ids}, g.Queue())
}

// pageMessages returns the messages that the page must show, in round 41 of a
// group of four.
func pageMessages(t *testing.T) (messages []string) {
	play := func(ranks []int, call func(*Group) error) *Group {
		groups, err := JoinLocal(t.Context(), Settings{
			Size: 4, Device: device.CPU, Heap: 1, RaiseHeap: true, FirstRound: 41,
			Log: slog.New(slog.DiscardHandler), Getenv: func(string) string { return "" },
		})
		if err != nil {
			t.Fatal(err)
		}
		errs := make([]error, len(groups))
		var running sync.WaitGroup
		for rank, g := range groups {
			t.Cleanup(func() { _ = g.Close() })
			if slices.Contains(ranks, rank) {
				running.Go(func() { errs[rank] = call(g) })
			}
		}
		running.Wait()
		messages = append(messages, errs[ranks[0]].Error())
		return groups[1]
	}
	odd := func(g *Group) int { return g.Rank() / 3 }
	play([]int{0, 1, 2, 3}, func(g *Group) error { return countOne(t.Context(), g, 1, int64(99*odd(g))) })
	play([]int{0, 1, 2, 3}, func(g *Group) error { return countOne(t.Context(), g, 1+odd(g), 0) })
	play([]int{3}, func(g *Group) error { return g.health.deviceFailure(errors.New("an illegal memory access")) })
	g := play([]int{1}, func(g *Group) error {
		ctx, cancel := context.WithDeadline(t.Context(), time.Time{})
		defer cancel()
		return g.health.gaveUp(ctx, diagnosis.Wait{Position: diagnosis.Position{Round: 41, Kind: layout.KindDispatch}, Missing: diagnosis.SetOf(3)})
	})

	step := diagnosis.Position{Round: 41, Kind: layout.KindCombine, Scope: layout.ScopeNode}
	messages = append(messages, g.health.unexplained(diagnosis.Wait{Position: step, Missing: diagnosis.SetOf(3)}).Error())
	v := diagnosis.Diagnosis{Ranks: []int{3}, Position: step, Timeout: config.DefaultTimeout, Detail: callAllocShared}
	messages = append(messages, g.warning(&v))
	messages = append(messages, g.network.railWarning(3, errors.New("rail 1 to rank 3 (mlx5_1:1 to mlx5_1:1): it carries nothing, while other rails to that rank do")))
	for _, v.Cause = range []diagnosis.Cause{
		diagnosis.CauseAbsent, diagnosis.CauseFrozen, diagnosis.CauseDead, diagnosis.CauseClosed, diagnosis.CauseMismatch,
	} {
		messages = append(messages, g.brokenBy(&v).Error())
	}
	v.Cause = diagnosis.CauseDead
	messages = append(messages, g.lossWarning(&v), g.lossWarning(&diagnosis.Diagnosis{Cause: diagnosis.CauseAbsent, Ranks: []int{3}, Timeout: config.DefaultTimeout}))
	messages = append(messages, recoveryMessages(t)...)
	v.Cause, v.Ranks, v.Awaited = diagnosis.CauseCancelled, []int{1}, []int{3}
	messages = append(messages, g.brokenBy(&v).Error())
	v.Cause, v.Scope, v.Links = diagnosis.CauseLink, layout.ScopeAll, []diagnosis.Link{{From: 1, To: 3}}
	return append(messages, g.brokenBy(&v).Error())
}

// recoveryMessages returns those of a group of four that goes on without rank 3.
func recoveryMessages(t *testing.T) []string {
	groups, err := JoinLocal(t.Context(), Settings{
		Size: 4, Device: device.CPU, Heap: 1, RaiseHeap: true, Log: slog.New(slog.DiscardHandler), Getenv: func(string) string { return "" },
	})
	if err != nil {
		t.Fatal(err)
	}
	var recovering sync.WaitGroup
	for _, g := range groups {
		t.Cleanup(func() { _ = g.Close() })
		if g.Rank() < 3 {
			recovering.Go(func() { _ = g.Recover(t.Context(), cluster.RecoveryOptions{Ranks: []int{0, 1, 2}}) })
		}
	}
	recovering.Wait()
	stale := layout.Report{Result: layout.WaitRefused, Round: 42}
	stale.Header.Fixed = layout.FixedHeader{Signature: layout.Signature{Kind: layout.KindCombine}, Fault: layout.Fault{Code: layout.FaultStale}}
	outvoted := membership.NoQuorum([]membership.Vote{3: membership.For}, slices.Repeat([]string{groups[0].member.Host(0)}, 4))
	return []string{
		groups[0].refused(&stale).Error(), groups[3].Recover(t.Context(), cluster.RecoveryOptions{}).Error(), groups[3].unrecovered(outvoted).Error(),
	}
}

func TestTheTroubleshootingPageShowsTheRealMessages(t *testing.T) {
	page, pageErr := os.ReadFile("../../docs/troubleshooting.md")
	host, hostErr := os.Hostname()
	if err := errors.Join(pageErr, hostErr); err != nil {
		t.Fatal(err)
	}
	var shown []string
	for _, block := range regexp.MustCompile("```text\n(.*)\n```").FindAllStringSubmatch(string(page), -1) {
		shown = append(shown, strings.NewReplacer("node-a", host, "node-b", host).Replace(block[1]))
	}
	messages := pageMessages(t)
	for _, message := range messages {
		if !slices.Contains(shown, message) {
			t.Errorf("the page lacks %q", message)
		}
	}
	for _, message := range shown {
		if !slices.Contains(messages, message) {
			t.Errorf("the page shows %q, which nothing gives", message)
		}
	}
}
