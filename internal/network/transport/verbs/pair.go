package verbs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
)

const (
	// rnrForever makes a sender wait without limit for a receiver that is slow
	// to poll, and rnrTimer is the code for 0.64 ms between its tries.
	rnrForever = 7
	rnrTimer   = 12
)

// pair is a reliable queue pair.
type pair struct {
	port *port
	link *link.Link // It is nil for a port's loopback.
	qp   uintptr
	own  pairInfo

	remoteAddrs []uint64 // By region.
	remoteKeys  []uint32
	// unfinished holds the posted writes, which complete in order.
	unfinished link.Queue[posted]
}

type posted struct {
	tag   transport.Tag
	bytes int64
}

func (q *pair) open(p *port, l *link.Link) (err error) {
	q.port, q.link = p, l
	attr := ibvQPInitAttr{sendCQ: p.cq, recvCQ: p.cq, srq: p.srq, maxSendWR: linkDepth, maxSendSGE: 1, qpType: qpTypeRC}
	if q.qp, err = p.make("making a queue pair", p.lib.createQP, p.lib.destroyQP, p.pd, uintptr(unsafe.Pointer(&attr))); err != nil {
		return err
	}
	// A random first sequence number rejects packets for an earlier pair of the
	// same number.
	q.own = pairInfo{Number: at[ibvQP](q.qp).number, PSN: rand.Uint32N(1 << 24)}
	access := uint32(accessRemoteWrite)
	if l == nil {
		access = accessRemoteRead
	}
	if err := q.modify(maskPKeyIndex|maskPort|maskAccessFlags, ibvQPAttr{
		state: qpStateInit, pkeyIndex: uint16(p.settings.PKeyIndex), port: uint8(p.info.Number), accessFlags: access,
	}); err != nil {
		return fmt.Errorf("starting a queue pair with the partition key index %d (NCCL_IB_PKEY): %w", p.settings.PKeyIndex, err)
	}
	return nil
}

func (q *pair) modify(mask uintptr, attr ibvQPAttr) error {
	return status(call(q.port.lib.modifyQP, q.qp, uintptr(unsafe.Pointer(&attr)), maskState|mask))
}

// route returns the way to a remote port. Within an InfiniBand subnet, which the
// first half of a GID names, the LID is enough.
func (p *port) route(remote portInfo) ibvAHAttr {
	route := ibvAHAttr{dlid: remote.LID, serviceLevel: uint8(p.settings.ServiceLevel), port: uint8(p.info.Number)}
	if p.alwaysGlobal || [8]byte(remote.GID[:]) != [8]byte(p.own.GID[:]) {
		route.isGlobal, route.dgid, route.sgidIndex = 1, remote.GID, uint8(p.info.GID.Index)
		route.hopLimit, route.trafficClass = 255, uint8(p.settings.TrafficClass)
	}
	return route
}

func (q *pair) connect(remotePort portInfo, remote pairInfo) error {
	p := q.port
	err := q.modify(maskAddress|maskPathMTU|maskDestQP|maskReceivePSN|maskMaxInboundReads|maskMinRNRTimer, ibvQPAttr{
		state: qpStateReadyToReceive, address: p.route(remotePort), pathMTU: min(p.own.MTU, remotePort.MTU),
		destQP: remote.Number, receivePSN: remote.PSN, maxInboundReads: 1, minRNRTimer: rnrTimer,
	})
	if err != nil {
		err = fmt.Errorf("routing from %v (GID %d) to %v: %w", p.info.GID.Addr.Unmap(), p.info.GID.Index, netip.AddrFrom16(remotePort.GID).Unmap(), err)
		if errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EINVAL) {
			err = fmt.Errorf("%w; the two addresses must be of one family and reach each other: see NCCL_IB_GID_INDEX and NCCL_IB_HCA", err)
		}
		return err
	}
	if err := q.modify(maskTimeout|maskRetryCount|maskRNRRetry|maskSendPSN|maskMaxReads, ibvQPAttr{
		state: qpStateReadyToSend, timeout: uint8(p.settings.Timeout), retryCount: uint8(p.settings.RetryCount),
		rnrRetry: rnrForever, sendPSN: q.own.PSN, maxReads: 1,
	}); err != nil {
		return fmt.Errorf("readying a queue pair to send: %w", err)
	}
	return nil
}

// fail ends the link. In the error state the pair neither reads nor fills a region.
func (q *pair) fail(cause error) {
	if q.link.Err == nil {
		_ = q.modify(0, ibvQPAttr{state: qpStateError}) // A dead device does neither anyway.
		q.port.device.layout.Fail(q.link, cause)
	}
}
