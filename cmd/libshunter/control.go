package main

import (
	"encoding/json"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// request is a verb with its arguments.
type request struct {
	Verb string
	// Number names a group, its set-up, or a failure.
	Number int64

	Environment map[string]string
	Rank, Size  int
	Experts     int
	Device      string
	GPU         *int
	// Heap is the budget, unless SHUNTER_HEAP gives one.
	Heap             int64
	Shrink, Forwards bool
	// Through is a group of the same ranks, whose control plane carries the rendezvous.
	Through  int64
	Gathered [][]byte
	// These are for benchmarks. See pace.
	InTurn   bool
	LinkRate float64

	Demand    round.Demand
	Table     tableRequest
	Balance   balanceRequest
	Placer    engine.Placer
	Directory []byte
}

type response struct {
	Failure    *failure `json:",omitempty"`
	Number     int64
	Version    string     `json:",omitempty"`
	Fabric     bool       `json:",omitempty"`
	Device     string     `json:",omitempty"`
	Gather     *[]byte    `json:",omitempty"`
	Info       *groupInfo `json:",omitempty"`
	Table      string     `json:",omitempty"`
	Invitation string     `json:",omitempty"`

	Progress *engine.Progress `json:",omitempty"`
	Files    []string         `json:",omitempty"`
	// Fields names the words of a block, in order.
	Fields []string `json:",omitempty"`
	// Bounds has the first expert of each rank, and then the number of experts.
	Bounds []int `json:",omitempty"`
}

// groupInfo describes a group.
type groupInfo struct {
	Nodes, Lost             []int
	HeapBytes, NetworkBytes int64
	// Metrics is the address at which the rank serves its metrics, if it does.
	Metrics string
}

func infoOf(g *group) *groupInfo {
	return &groupInfo{
		Nodes: g.Topology().Node, Lost: g.Lost(), HeapBytes: g.HeapBytes(), NetworkBytes: g.NetworkBytes(), Metrics: g.MetricsAddress(),
	}
}

// control answers a request. Both are JSON.
func control(text []byte) []byte {
	var r request
	var answer response
	err := json.Unmarshal(text, &r)
	if err == nil {
		answer, err = r.answer()
	}
	if err != nil {
		answer = response{Failure: describe(err)}
	}
	text, _ = json.Marshal(answer) // Nothing in a response can fail to encode.
	return text
}

func (r *request) answer() (response, error) {
	switch r.Verb {
	case "about":
		return response{Version: config.Version, Fabric: builtWith("fabric"), Fields: fieldNames}, nil
	case "experts":
		bounds, err := expertBounds(r.Experts, r.Size)
		return response{Bounds: bounds}, err
	case "failure":
		return response{}, takeFailure(r.Number)
	case "settings":
		s, err := r.settings()
		return response{Device: s.Device}, err
	case "join":
		return join(r)
	case "advance":
		return advance(r)
	case "info":
		if g := findGroup(r.Number); g != nil {
			return response{Info: infoOf(g)}, nil
		}
		return response{}, engine.ErrClosed
	case "hint":
		s, err := r.settings()
		if err != nil {
			return response{}, err
		}
		bytes, err := engine.HeapHint(&s, r.Demand)
		return response{Number: bytes}, err
	case "wave":
		if g := findGroup(r.Number); g != nil {
			tokens, err := g.WaveTokens(r.Demand)
			return response{Number: tokens}, err
		}
		return response{}, engine.ErrClosed
	case "table":
		return r.Table.answer()
	case "balance":
		return r.Balance.answer()
	case "placer":
		if g := findGroup(r.Number); g != nil {
			progress, text := g.Progress(r.Placer)
			return response{Table: string(text), Progress: &progress}, nil
		}
		return response{}, engine.ErrClosed
	case "trace":
		names, err := writeTraces(string(r.Directory))
		return response{Files: names}, err
	case "invitation":
		if g := findGroup(r.Number); g != nil {
			return response{Invitation: g.Invitation()}, nil
		}
		return response{}, engine.ErrClosed
	case "pace", "rewind":
		return response{}, pace(r)
	case "close":
		stopSetUp(r.Number)
		return response{}, closeGroup(r.Number)
	}
	return response{}, fmt.Errorf("there is no request %q", r.Verb)
}

func builtWith(tag string) bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.ContainsFunc(info.Settings, func(s debug.BuildSetting) bool {
		return s.Key == "-tags" && slices.Contains(strings.Split(s.Value, ","), tag)
	})
}
