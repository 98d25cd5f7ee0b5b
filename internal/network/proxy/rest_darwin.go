package proxy

import (
	"runtime"
	"time"
)

func yield() { runtime.Gosched() }

func doze(d time.Duration) { time.Sleep(d) }
