package proxy

import (
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// notice is what the two ends of a link tell each other about a rail. It is a write of no
// bytes. Its tag holds, from the top: noticeMark, the kind, the rail, and then the
// evidence of a shutRequest or the incomplete messages of a shutReply.
type notice struct {
	kind       noticeKind
	rail       int
	evidence   evidence
	incomplete incompleteSet
}

type noticeKind int

const (
	ping noticeKind = iota
	pong
	// shutRequest says that its sender has given the rail up, and shutReply that its sender
	// has shut the rail.
	shutRequest
	shutReply
	noticeKinds
)

const (
	noticeMark transport.Tag = 1 << (transport.TagBits - 1)
	kindShift                = transport.TagBits - 3
	railShift                = kindShift - 5
	// incompleteRoundBits are plenty, since a link sends nothing new between the request and
	// the reply.
	incompleteRoundBits = railShift - layout.Slots
)

func (n notice) encode() transport.Tag {
	tag := noticeMark | transport.Tag(n.kind)<<kindShift | transport.Tag(n.rail)<<railShift
	switch n.kind {
	case shutRequest:
		tag |= transport.Tag(n.evidence)
	case shutReply:
		tag |= transport.Tag(n.incomplete)
	default:
	}
	return tag
}

func isNotice(tag transport.Tag) bool { return tag&^(noticeMark-1) == noticeMark }

func decodeNotice(tag transport.Tag) notice {
	body := tag & (1<<railShift - 1)
	return notice{noticeKind(tag>>kindShift) % noticeKinds, int(tag>>railShift) % transport.MaxRails, evidence(body), incompleteSet(body)}
}

// incompleteSet names the messages that lack a piece. It has the low bits of the oldest
// one's round, and below them a bit for that round and for each of the next three.
type incompleteSet uint16

func newIncompleteSet(oldest layout.Round) incompleteSet {
	return incompleteSet(oldest%(1<<incompleteRoundBits)) << layout.Slots
}

func (k incompleteSet) has(n layout.Round) bool {
	ahead := (n - layout.Round(k>>layout.Slots)) % (1 << incompleteRoundBits)
	return ahead < layout.Slots && k>>ahead&1 != 0
}
