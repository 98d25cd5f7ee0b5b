package engine

import (
	"context"
	"fmt"
	"os"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// segmentSpec describes the segments of a mapping.
type segmentSpec struct {
	what string
	// bytes returns the size of a rank's segment.
	bytes func(rank int) int64
	// clear is the number of leading bytes that must be zero.
	clear int64
	// host asks for zeroed host memory that the device can use.
	host bool
	// private is set if no other rank is to map the segment.
	private bool
}

func each(bytes int64) func(int) int64 { return func(int) int64 { return bytes } }

// A segmentHandle is what a rank needs in order to map another's segment: a descriptor, or on
// the fabric path a fabric handle.
type segmentHandle struct {
	file   *os.File
	fabric []byte
}

// createSegment makes this rank's segment. The key names it on all ranks.
func (r *rankInfo) createSegment(path PeerPath, key string, spec segmentSpec) (made device.Segment, err error) {
	switch bytes, fabric := spec.bytes(r.rank), path == PathFabric && !spec.private; {
	case fabric && spec.host:
		made, err = r.device.(*cuda.Device).CreateHostFabric(key, bytes)
	case fabric:
		made, err = r.device.(*cuda.Device).CreateFabric(key, bytes, spec.clear)
	case spec.host:
		if made, err = device.HostSegment(shm.Create(bytes)); err == nil {
			made, err = r.device.Pin(made, bytes)
		}
	default:
		made, err = r.device.Create(key, bytes, spec.clear)
	}
	return made, spec.explain(r.rank, err)
}

// openSegment maps the segment that another rank has made with createSegment.
func (r *rankInfo) openSegment(key string, spec segmentSpec, rank int, from segmentHandle) (made device.Segment, err error) {
	switch bytes := spec.bytes(rank); {
	case from.file == nil:
		made, err = r.device.(*cuda.Device).OpenFabric(key, from.fabric, bytes)
	case spec.host:
		if made, err = device.HostSegment(shm.Open(from.file, bytes)); err == nil {
			made, err = r.device.Pin(made, bytes)
		}
	default:
		made, err = r.device.Open(key, from.file, bytes)
	}
	return made, spec.explain(rank, err)
}

func (s segmentSpec) explain(rank int, err error) error {
	if err != nil {
		return fmt.Errorf("cannot map the %d bytes of %s of rank %d: %w", s.bytes(rank), s.what, rank, err)
	}
	return nil
}

// exchangeSegments is collective. It calls open with the handle of each other rank of this
// node. If open fails on any rank, all get the error. Off the fabric path, nodes must be the
// member's own, since descriptors pass only within those.
func (r *rankInfo) exchangeSegments(ctx context.Context, path PeerPath, nodes []int, own device.Segment, open func(int, segmentHandle) error) error {
	if path != PathFabric {
		return r.member.Share(ctx, []*os.File{own.File()}, func(rank int, files []*os.File) error {
			if rank == r.rank {
				return nil
			}
			return open(rank, segmentHandle{file: files[0]})
		})
	}
	handles, err := r.member.AllGather(ctx, cuda.FabricHandle(own))
	if err != nil {
		return err
	}
	for _, rank := range r.nodePeers(nodes) {
		if err = open(rank, segmentHandle{fabric: handles[rank]}); err != nil {
			break
		}
	}
	return r.member.Agree(ctx, err)
}

// nodePeers returns the other ranks of this rank's node that are not lost, given each rank's node.
func (r *rankInfo) nodePeers(nodes []int) (peers []int) {
	for rank, node := range nodes {
		if node == nodes[r.rank] && rank != r.rank && !r.member.Lost(rank) {
			peers = append(peers, rank)
		}
	}
	return peers
}
