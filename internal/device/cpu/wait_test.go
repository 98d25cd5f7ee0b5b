package cpu

import (
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
)

// trio is global because a Ptr does not keep a value from moving with its stack.
var trio struct {
	board [1]layout.Board
	mail  [3][layout.Slots]layout.Mail
	peers [3]layout.Peer
}

// script is a courier that does the next of its acts whenever a wait lacks mail.
type script []func()

func (s *script) Carry(layout.Scope, layout.Round, time.Duration, time.Duration) bool {
	if len(*s) > 0 {
		(*s)[0]()
		*s = (*s)[1:]
	}
	return true
}

func (*script) Release() {}

// Rank 0 has seen rank 1's letter, which changes just as that of rank 2 comes.
func TestAnOverwrittenLetterIsMissingAndNoMismatch(t *testing.T) {
	const round = layout.Round(0)
	mailOf := func(r layout.Round, kind layout.Kind) layout.Mail {
		return layout.Mail{Tag: r.Tag(), Letter: layout.Letter{Header: layout.Header{Terms: layout.Terms{Kind: kind}}}}
	}
	var others layout.Roster
	others.Unheard.Add(1)
	others.Unheard.Add(2)
	board, sound := &trio.board[0], mailOf(round, layout.KindCombine)
	leave, oust := func() { board.Gone.Add(1) }, func() { board.Roster.Amend(&others) }
	for name, test := range map[string]struct {
		changed          layout.Mail
		then             func()
		failure, refusal layout.Verdict
	}{
		"wiped":          {then: leave, failure: layout.VerdictGone},
		"a later round":  {changed: mailOf(round+layout.Slots, layout.KindDispatch), then: leave, failure: layout.VerdictGone},
		"struck off":     {then: oust},
		"the same round": {changed: mailOf(round, layout.KindDispatch), then: leave, refusal: layout.VerdictMismatch},
	} {
		*board = layout.Board{}
		trio.mail = [3][layout.Slots]layout.Mail{{sound}, {sound}}
		for rank := range trio.peers {
			trio.peers[rank] = layout.Peer{Via: int32(rank), Lane: -1, Mail: mem.PtrTo(trio.mail[rank][:])}
		}
		d := Device{
			group:   &layout.Group{Ranks: 3, Peers: mem.PtrTo(trio.peers[:]), Board: mem.PtrTo(trio.board[:]), Shrinks: 1, TimeoutNs: int64(time.Minute)},
			courier: &script{func() { trio.mail[1][0], trio.mail[2][0] = test.changed, sound }, test.then},
		}
		d.wait(t.Context(), &layout.Call{Letter: sound.Letter}, layout.Step{Scope: layout.ScopeAll}, new(layout.Ticket))
		if board.Failure.Verdict != test.failure || board.Refusal.Verdict != test.refusal {
			t.Errorf("%s: the failure is %d, and the refusal %d", name, board.Failure.Verdict, board.Refusal.Verdict)
		}
		if missing := board.Failure.Missing.Has(1); missing != (test.failure != layout.VerdictNone) {
			t.Errorf("%s: that rank 1 is missing is %v", name, missing)
		}
	}
}
