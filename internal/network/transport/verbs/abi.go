package verbs

// This file mirrors what is used of <infiniband/verbs.h> on 64-bit Linux. Each
// field's tag is its name there, and a test checks every offset, size and constant
// against the installed header. Structs that only the library allocates stop at
// the last field that is read.

const (
	accessLocalWrite      = 1
	accessRemoteWrite     = 2
	accessRemoteRead      = 4
	accessRelaxedOrdering = 1 << 20

	qpTypeRC = 2

	qpStateInit           = 1
	qpStateReadyToReceive = 2
	qpStateReadyToSend    = 3
	qpStateError          = 6

	maskState           = 1 << 0
	maskAccessFlags     = 1 << 3
	maskPKeyIndex       = 1 << 4
	maskPort            = 1 << 5
	maskAddress         = 1 << 7
	maskPathMTU         = 1 << 8
	maskTimeout         = 1 << 9
	maskRetryCount      = 1 << 10
	maskRNRRetry        = 1 << 11
	maskReceivePSN      = 1 << 12
	maskMaxReads        = 1 << 13
	maskMinRNRTimer     = 1 << 15
	maskSendPSN         = 1 << 16
	maskMaxInboundReads = 1 << 17
	maskDestQP          = 1 << 20

	opWrite              = 0
	opWriteWithImmediate = 1
	opRead               = 4
	sendSignaled         = 2

	statusSuccess       = 0
	statusFlushed       = 5
	statusRemoteAccess  = 10
	statusRetryExceeded = 12

	eventCQError     = 0
	eventQPFatal     = 1
	eventQPRequest   = 2
	eventQPAccess    = 3
	eventDeviceFatal = 8
	eventPortActive  = 9
	eventPortError   = 10

	portActive      = 4
	portGRHRequired = 1
	mtu256          = 1
	mtu4096         = 5
)

// ibvContext holds the table through which the header's inline functions call.
type ibvContext struct {
	_           [96]byte
	pollCQ      uintptr `c:"ops.poll_cq"`
	reqNotifyCQ uintptr `c:"ops.req_notify_cq"`
	_           [96]byte
	postSend    uintptr `c:"ops.post_send"`
	postRecv    uintptr `c:"ops.post_recv"`
	_           [40]byte
	commandFD   int32 `c:"cmd_fd"`
	asyncFD     int32 `c:"async_fd"`
}

type ibvCompChannel struct {
	_  uintptr
	fd int32 `c:"fd"`
}

type ibvMR struct {
	_    [36]byte
	lkey uint32 `c:"lkey"`
	rkey uint32 `c:"rkey"`
}

type ibvQP struct {
	_      [52]byte
	number uint32 `c:"qp_num"`
}

// ibvPortAttr has room to spare, since later versions of the struct are longer.
type ibvPortAttr struct {
	state      uint32 `c:"state"`
	_          uint32
	activeMTU  uint32 `c:"active_mtu"`
	_          [8]byte
	maxMessage uint32 `c:"max_msg_sz"`
	_          [10]byte
	lid        uint16 `c:"lid"`
	_          [11]byte
	flags      uint8 `c:"flags"`
	_          [80]byte
}

type ibvECE struct {
	vendor  uint32 `c:"vendor_id"`
	options uint32 `c:"options"`
	_       uint32
}

type ibvQPInitAttr struct {
	_          uintptr
	sendCQ     uintptr `c:"send_cq"`
	recvCQ     uintptr `c:"recv_cq"`
	_          uintptr
	maxSendWR  uint32 `c:"cap.max_send_wr"`
	maxRecvWR  uint32 `c:"cap.max_recv_wr"`
	maxSendSGE uint32 `c:"cap.max_send_sge"`
	maxRecvSGE uint32 `c:"cap.max_recv_sge"`
	_          uint32
	qpType     uint32 `c:"qp_type"`
	_          uint32
}

type ibvAHAttr struct {
	dgid         [16]byte `c:"grh.dgid"`
	_            uint32
	sgidIndex    uint8 `c:"grh.sgid_index"`
	hopLimit     uint8 `c:"grh.hop_limit"`
	trafficClass uint8 `c:"grh.traffic_class"`
	_            uint8
	dlid         uint16 `c:"dlid"`
	serviceLevel uint8  `c:"sl"`
	_            [2]byte
	isGlobal     uint8 `c:"is_global"`
	port         uint8 `c:"port_num"`
}

type ibvQPAttr struct {
	state           uint32 `c:"qp_state"`
	_               uint32
	pathMTU         uint32 `c:"path_mtu"`
	_               [8]byte
	receivePSN      uint32 `c:"rq_psn"`
	sendPSN         uint32 `c:"sq_psn"`
	destQP          uint32 `c:"dest_qp_num"`
	accessFlags     uint32 `c:"qp_access_flags"`
	_               [20]byte
	address         ibvAHAttr `c:"ah_attr"`
	_               ibvAHAttr
	pkeyIndex       uint16 `c:"pkey_index"`
	_               [4]byte
	maxReads        uint8 `c:"max_rd_atomic"`
	maxInboundReads uint8 `c:"max_dest_rd_atomic"`
	minRNRTimer     uint8 `c:"min_rnr_timer"`
	port            uint8 `c:"port_num"`
	timeout         uint8 `c:"timeout"`
	retryCount      uint8 `c:"retry_cnt"`
	rnrRetry        uint8 `c:"rnr_retry"`
	_               [11]byte
}

type ibvSGE struct {
	addr   uint64 `c:"addr"`
	length uint32 `c:"length"`
	lkey   uint32 `c:"lkey"`
}

type ibvSendWR struct {
	id         uint64  `c:"wr_id"`
	next       uintptr `c:"next"`
	sges       uintptr `c:"sg_list"`
	numSGEs    int32   `c:"num_sge"`
	opcode     uint32  `c:"opcode"`
	flags      uint32  `c:"send_flags"`
	immediate  [4]byte `c:"imm_data"`
	remoteAddr uint64  `c:"wr.rdma.remote_addr"`
	rkey       uint32  `c:"wr.rdma.rkey"`
	_          [76]byte
}

type ibvRecvWR struct {
	id uint64 `c:"wr_id"`
	_  [24]byte
}

type ibvWC struct {
	id          uint64 `c:"wr_id"`
	status      uint32 `c:"status"`
	_           uint32
	vendorError uint32 `c:"vendor_err"`
	_           uint32
	immediate   [4]byte `c:"imm_data"`
	_           [20]byte
}

type ibvAsyncEvent struct {
	// element is a queue pair's address or, in its low half, a port's number.
	element uintptr `c:"element"`
	kind    uint32  `c:"event_type"`
}
