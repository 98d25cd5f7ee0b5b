package spawn

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// Execute runs a program's command until it ends or is interrupted, prints its
// error, and returns the exit status.
func Execute(root *cobra.Command) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	err := root.ExecuteContext(ctx)
	switch {
	case err == nil:
		return 0
	case ctx.Err() != nil:
		if os.Getenv(childVariable) == "" {
			root.PrintErrln("shunter:", context.Cause(ctx))
		}
	case !errors.Is(err, ErrReported):
		root.PrintErrln("shunter:", strings.TrimPrefix(err.Error(), "shunter: "))
	}
	return 1
}
