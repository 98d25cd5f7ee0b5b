package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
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
	rail *rail // It is nil for a port's loopback.
	// index is the pair's position in its port's pairs.
	index uint64
	qp    uintptr
	own   pairInfo

	// unfinished holds the posted writes, which complete in order, and bytes is their size.
	unfinished link.Queue[posted]
	bytes      int64
}

// ece holds the options of enhanced connection establishment, by which two NICs of one
// vendor agree on features such as selective retransmission.
type ece struct{ Vendor, Options uint32 }

type posted struct {
	tag   transport.Tag
	bytes int64
}

// open makes the pair, and gives it that many receives.
func (q *pair) open(receives int) (err error) {
	p := q.port
	// A write takes two work requests if it is to be routed adaptively.
	attr := ibvQPInitAttr{sendCQ: p.cq, recvCQ: p.cq, maxSendWR: 2 * linkDepth, maxRecvWR: uint32(max(receives, 1)), maxSendSGE: 1, maxRecvSGE: 1, qpType: qpTypeRC}
	if q.qp, err = p.make("making a queue pair", p.lib.createQP, p.lib.destroyQP, p.pd, uintptr(unsafe.Pointer(&attr))); err != nil {
		return err
	}
	// A random first sequence number rejects packets for an earlier pair of the
	// same number.
	q.own = pairInfo{Number: at[ibvQP](q.qp).number, PSN: rand.Uint32N(1 << 24)}
	access := uint32(accessRemoteWrite)
	if q.rail == nil {
		access = accessRemoteRead
	}
	if err := q.modify(maskPKeyIndex|maskPort|maskAccessFlags, ibvQPAttr{
		state: qpStateInit, pkeyIndex: uint16(p.settings.PKeyIndex), port: uint8(p.info.Number), accessFlags: access,
	}); err != nil {
		return fmt.Errorf("starting a queue pair with the partition key index %d (NCCL_IB_PKEY): %w", p.settings.PKeyIndex, err)
	}
	if q.rail != nil && !p.settings.NoECE {
		q.own.ECE = q.queryECE()
	}
	for i := 0; i < receives && err == nil; i++ {
		err = q.postReceive()
	}
	return err
}

// queryECE returns nil if the library or the NIC has no ECE.
func (q *pair) queryECE() *ece {
	var options ibvECE
	if lib := q.port.lib; lib.queryECE == 0 || lib.setECE == 0 || status(call(lib.queryECE, q.qp, uintptr(unsafe.Pointer(&options)))) != nil {
		return nil
	}
	return &ece{options.vendor, options.options}
}

// setECE reports whether both ends have ECE, and this NIC has taken the peer's options.
func (q *pair) setECE(remote *ece) bool {
	if q.own.ECE == nil || remote == nil {
		return false
	}
	options := ibvECE{vendor: remote.Vendor, options: remote.Options}
	return status(call(q.port.lib.setECE, q.qp, uintptr(unsafe.Pointer(&options)))) == nil
}

func (q *pair) postReceive() error {
	p := q.port
	p.receive.id = receiveID | q.index
	if err := status(p.call(p.table.postRecv, q.qp, addressOf(&p.receive), addressOf(&p.out[0]))); err != nil {
		return fmt.Errorf("posting a receive: %w", err)
	}
	return nil
}

func (q *pair) modify(mask uintptr, attr ibvQPAttr) error {
	return status(call(q.port.lib.modifyQP, q.qp, uintptr(unsafe.Pointer(&attr)), maskState|mask))
}

// route returns the way to a remote port. Within an InfiniBand subnet the LID is enough.
// Another subnet is reached through a router, by the FLID if the remote port has one.
func (p *port) route(remote portInfo) ibvAHAttr {
	route := ibvAHAttr{dlid: remote.LID, serviceLevel: uint8(p.settings.ServiceLevel), port: uint8(p.info.Number)}
	routed := p.info.Kind == nic.InfiniBand && nic.Subnet(remote.GID) != nic.Subnet(p.own.GID)
	if routed {
		route.dlid = cmp.Or(nic.FLID(remote.GID), remote.LID)
	}
	if p.alwaysGlobal || routed {
		route.isGlobal, route.dgid, route.sgidIndex = 1, remote.GID, uint8(p.info.GID.Index)
		route.hopLimit, route.trafficClass = 255, uint8(p.settings.TrafficClass)
	}
	return route
}

func (q *pair) connect(remotePort portInfo, remote pairInfo) error {
	p, negotiates := q.port, q.setECE(remote.ECE)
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
	if q.own.ECE = nil; negotiates {
		q.own.ECE = q.queryECE()
	}
	return nil
}
