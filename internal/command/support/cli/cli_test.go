package cli

import (
	"bufio"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
)

func TestFlagsTakeOnlyTheirKindOfValue(t *testing.T) {
	for _, c := range []struct{ args, want string }{
		{"--n=010 --choice=bF16 --path=./-a --paths=a,b --paths=c", "10 BF16 ./-a [a,b c]"},
		{"--n=0", "from 1 to 64"},
		{"--n=65", "from 1 to 64"},
		{"--n=0x10", "from 1 to 64"},
		{"--any=-1", "a whole number, 0 or more"},
		{"--choice=", "one of BF16, fp8"},
		{"--path=", "needs a path"},
		{"--path --n=1", "needs a path"},
		{"--paths -", "needs a path"},
	} {
		var n int
		var chosen, name string
		var names []string
		set := pflag.NewFlagSet("", pflag.ContinueOnError)
		set.Var(Number(&n, 1, 64), "n", "")
		set.Var(Number(&n, 0, NoLimit), "any", "")
		set.Var(Choice(&chosen, "BF16", "fp8"), "choice", "")
		set.Var(Path(&name), "path", "")
		set.Var(Paths(&names), "paths", "")
		err := set.Parse(strings.Fields(c.args))
		if got := fmt.Sprintln(err, n, chosen, name, names); !strings.Contains(got, c.want) || (err == nil) != (n != 0) {
			t.Errorf("%s gave %s", c.args, got)
		}
	}
}

func TestForeignTextCannotSteerATerminal(t *testing.T) {
	if got := Printable("vö\x1b[2J\u202e\u009bx\ny"); got != "vö [2J  x; y" {
		t.Errorf("got %q", got)
	}
}

func TestALogGetsWholeLinesOfProgress(t *testing.T) {
	var p Meter
	p.Begin("timing dispatch")
	p.Expect(4)
	p.Step()
	log, w := io.Pipe()
	stop := p.show(w, time.Millisecond)
	line, err := bufio.NewReader(log).ReadString('\n')
	_ = log.Close()
	if stop(); err != nil || !strings.HasSuffix(line, " s: timing dispatch, 25%\n") {
		t.Errorf("got %q and %v", line, err)
	}
}
