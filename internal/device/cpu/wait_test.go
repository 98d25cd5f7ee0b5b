package cpu

import (
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/round/roundtest"
)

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
	sound := mailOf(round, layout.KindCombine)
	leave := func(board *layout.Board) { board.Gone.Add(1) }
	oust := func(board *layout.Board) { board.Roster.Amend(&others) }
	for name, test := range map[string]struct {
		changed          layout.Mail
		then             func(*layout.Board)
		failure, refusal layout.Verdict
	}{
		"wiped":          {then: leave, failure: layout.VerdictGone},
		"a later round":  {changed: mailOf(round+layout.Slots, layout.KindDispatch), then: leave, failure: layout.VerdictGone},
		"struck off":     {then: oust},
		"the same round": {changed: mailOf(round, layout.KindDispatch), then: leave, refusal: layout.VerdictMismatch},
	} {
		g := roundtest.Group(t, 3)
		g.Shrinks = 1
		board := g.Board.At(0)
		*roundtest.Mail(g, 0), *roundtest.Mail(g, 1) = sound, sound
		d := Device{group: g, courier: &script{
			func() { *roundtest.Mail(g, 1), *roundtest.Mail(g, 2) = test.changed, sound },
			func() { test.then(board) },
		}}
		d.wait(t.Context(), &layout.Call{Letter: sound.Letter}, layout.Step{Scope: layout.ScopeAll}, new(layout.Ticket))
		if board.Failure.Verdict != test.failure || board.Refusal.Verdict != test.refusal {
			t.Errorf("%s: the failure is %d, and the refusal %d", name, board.Failure.Verdict, board.Refusal.Verdict)
		}
		if missing := board.Failure.Missing.Has(1); missing != (test.failure != layout.VerdictNone) {
			t.Errorf("%s: that rank 1 is missing is %v", name, missing)
		}
	}
}
