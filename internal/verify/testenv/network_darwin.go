package testenv

import (
	"errors"
	"os"
)

func unshareNetwork() (*os.File, error) { return nil, errors.ErrUnsupported }
