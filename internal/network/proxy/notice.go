package proxy

import (
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// notice is what the two ends of a link tell each other of a rail. It is a write
// of no bytes. Its tag holds, from the top: noticeMark, the kind, the rail, and the
// insight of an ask or the lack of a tell.
type notice struct {
	kind    noticeKind
	rail    int
	insight insight
	lack    lack
}

type noticeKind int

const (
	ping noticeKind = iota
	pong
	// ask says that the sender has given the rail up, and tell that it has shut it.
	ask
	tell
	noticeKinds
)

const (
	noticeMark transport.Tag = 1 << (transport.TagBits - 1)
	kindShift                = transport.TagBits - 3
	railShift                = kindShift - 5
	// lackRoundBits are plenty, since a link sends nothing new between ask and tell.
	lackRoundBits = railShift - layout.Slots
)

func (n notice) encode() transport.Tag {
	tag := noticeMark | transport.Tag(n.kind)<<kindShift | transport.Tag(n.rail)<<railShift
	switch n.kind {
	case ask:
		tag |= transport.Tag(n.insight)
	case tell:
		tag |= transport.Tag(n.lack)
	default:
	}
	return tag
}

func isNotice(tag transport.Tag) bool { return tag&^(noticeMark-1) == noticeMark }

func decodeNotice(tag transport.Tag) notice {
	body := tag & (1<<railShift - 1)
	return notice{noticeKind(tag>>kindShift) % noticeKinds, int(tag>>railShift) % transport.MaxRails, insight(body), lack(body)}
}

// lack names the messages that are not whole. It has the low bits of the oldest
// one's round, and below them a bit for that round and each of the next three.
type lack uint16

func newLack(oldest layout.Round) lack { return lack(oldest%(1<<lackRoundBits)) << layout.Slots }

func (k lack) has(n layout.Round) bool {
	ahead := (n - layout.Round(k>>layout.Slots)) % (1 << lackRoundBits)
	return ahead < layout.Slots && k>>ahead&1 != 0
}
